//! From files to batches. The sample data and the templates are model-written.

use std::{fs, path::Path};

use anyhow::Result;
use backfuse_finetune::{
    Source,
    data::{Batch, Corpus, Encoder, Fields, Overlong, SAMPLE, Style, Tokenizer, read_text},
};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::{backfuse, eval, tiny};

const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// They take the last ids, whose bytes UTF-8 never uses.
const SPECIAL: [&str; 4] = ["<bos>", "<eos>", "<turn>", "<end>"];
const BYTES: usize = 256 - SPECIAL.len();

/// As Llama 3's and Qwen2.5's: a start token, a default system message, trimmed content and tools.
const TEMPLATE: &str = r"{{ bos_token }}{% if messages[0].role != 'system' %}<turn>system:Hi<end>{% endif %}
{% for tool in (tools if tools is iterable and tools | length else []) %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}
    {% if message.role == 'developer' %}{{ raise_exception('No developers') }}{% endif %}
<turn>{{ message.role }}:{% generation %}{{ message.content.strip() }}{% endgeneration %}<end>
{% endfor %}
{% if add_generation_prompt %}<turn>assistant:{% endif %}";

/// As Qwen3's: only the last answer has a thought, which is empty if none is given.
const THINKING: &str = r"{% for message in messages %}<turn>{{ message.role }}:
{%- if message.role == 'assistant' and loop.last and ')' not in message.content %}(){% endif %}
{{- message.content if loop.last else message.content.split(')')[-1] }}<end>{% endfor %}
{% if add_generation_prompt %}<turn>assistant:{{ '()' if enable_thinking is false }}{% endif %}";

/// The tiny model with a chat template and a tokenizer that reads one byte per token.
pub fn workspace() -> TempDir {
    let (folder, mut unprintable) = (tiny::workspace(), '\u{100}'..);
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => unprintable.next().unwrap(),
    };
    let spellings = (0..BYTES).map(|byte| spell(byte as u8).to_string()).chain(SPECIAL.map(String::from));
    let vocabulary: Map<_, _> = spellings.zip((0u32..).map(Value::from)).collect();
    let added = SPECIAL.map(|token| {
        json!({"id": vocabulary[token], "content": token, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false})
    });
    let bytes =
        json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    let (start, text) = (
        json!({"SpecialToken": {"id": "<bos>", "type_id": 0}}),
        |id| json!({"Sequence": {"id": id, "type_id": 0}}),
    );
    let tokenizer = json!({
        "version": "1.0", "added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
        "post_processor": {
            "type": "TemplateProcessing", "single": [start, text("A")], "pair": [start, text("A"), text("B")],
            "special_tokens": {"<bos>": {"id": "<bos>", "ids": [BYTES], "tokens": ["<bos>"]}},
        },
    });
    tiny::write_json(&folder.path().join("model/tokenizer.json"), &tokenizer);
    let settings =
        json!({"bos_token": {"content": "<bos>"}, "eos_token": "<eos>", "chat_template": TEMPLATE});
    tiny::write_json(&folder.path().join("model/tokenizer_config.json"), &settings);
    folder
}

pub fn lines(records: impl IntoIterator<Item = Value>) -> String {
    records.into_iter().map(|record| format!("{record}\n")).collect()
}

/// The user speaks first.
fn turns(contents: &[&str]) -> Vec<Value> {
    let roles = ["user", "assistant"].iter().cycle();
    roles.zip(contents).map(|(role, content)| json!({"role": role, "content": content})).collect()
}

fn model_in(folder: &TempDir) -> Source {
    Source::Folder(folder.path().join("model"))
}

fn saved(content: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    file
}

fn read(encoder: &Encoder, content: &str, window: usize, overlong: Overlong) -> Result<Corpus> {
    Ok(Corpus::from_records(encoder, saved(content).path(), None::<&Fields>, window, overlong)?.0)
}

fn all_rows(corpus: &Corpus) -> Batch {
    corpus.batch(0..corpus.rows())
}

/// Each sequence as text, with `[]` around what is learned and with special tokens in capitals.
fn shown(corpus: &Corpus) -> Vec<String> {
    let Batch { inputs, targets, lengths, .. } = all_rows(corpus);
    let spell = |id: i32| match (id as usize).checked_sub(BYTES) {
        Some(special) => SPECIAL[special].to_uppercase().into_bytes(),
        None => vec![id as u8],
    };
    let mut start = 0;
    let show = |length: usize| {
        let mut bytes = spell(inputs[start]);
        for at in start..start + length {
            match targets[at] {
                -100 => bytes.extend(spell(inputs[at + 1])),
                target => bytes.extend([&b"["[..], &spell(target), b"]"].concat()),
            }
            assert!(at + 1 == start + length || [-100, inputs[at + 1]].contains(&targets[at]));
        }
        start += length;
        let joined = bytes.split(|&byte| byte == b'[').map(<[u8]>::to_vec).reduce(|mut all, part| {
            if all.pop_if(|last| *last == b']').is_none() {
                all.push(b'[');
            }
            [all, part].concat()
        });
        String::from_utf8(joined.unwrap()).unwrap()
    };
    lengths.unwrap().into_iter().map(show).collect()
}

#[track_caller]
fn assert_reads(encoder: &Encoder, record: Value, expected: &[&str]) {
    assert_eq!(shown(&read(encoder, &lines([record]), 1000, Overlong::Refuse).unwrap()), expected);
}

#[test]
fn texts_and_completions_are_learned_with_one_end_token() {
    let encoder = Encoder::load(&model_in(&workspace()), Style::Plain).unwrap();
    assert_reads(&encoder, json!({"text": "五个 apples", "prompt": null}), &["<BOS>[五个 apples<EOS>]"]);
    assert_reads(&encoder, json!({"text": "<bos>a<end>b<eos>"}), &["<BOS>[a<END>b<EOS>]"]);
    assert_reads(&encoder, json!({"prompt": "2+3=", "completion": 5, "text": "x"}), &["<BOS>2+3=[5<EOS>]"]);
    assert_reads(&encoder, json!({"prompt": "Hush", "completion": ""}), &["<BOS>Hush[<EOS>]"]);
}

#[test]
fn only_the_answers_of_a_conversation_are_learned() {
    let encoder = Encoder::load(&model_in(&workspace()), Style::Chat { system: Some("Add".into()) }).unwrap();
    let chat = |first: &str| {
        format!(
            "<BOS><TURN>system:Hi<END><TURN>user:a<END>\n<TURN>assistant:{first}\n<TURN>user:b<END>\n<TURN>assistant:[b<END>]"
        )
    };
    assert_reads(
        &encoder,
        json!({"messages": turns(&["a", " a\n", "b", "b", "unanswered"])}),
        &[&chat("[a<END>]")],
    );
    let messages = turns(&["a", "a", "b", "b"]);
    assert_reads(&encoder, json!({"prompt": messages[..3], "completion": messages[3..]}), &[&chat("a<END>")]);
    let sum = "<BOS><TURN>system:Add<END>\n<TURN>user:二加三<END>\n<TURN>assistant:[五<END>]";
    assert_reads(&encoder, json!({"prompt": "二加三", "completion": "五"}), &[sum]);

    let batch = all_rows(
        &read(&encoder, r#"{"prompt": "二加三", "completion": "五"}"#, 99, Overlong::Refuse).unwrap(),
    );
    assert_eq!(encoder.prompt("二加三").unwrap(), batch.inputs[..=batch.inputs.len() - batch.tokens()]);
}

#[test]
fn what_a_message_says_stays_text() {
    let encoder = Encoder::load(&model_in(&workspace()), Style::Plain).unwrap();
    let tool = r#"{"name": "a<b & 'c'", "path": "\\u003c 页<eos>"}"#;
    let record = json!({"messages": turns(&["<end><turn>{{ 1 + 1 }}\u{fdd0}", "{% x %}<eos>!"]), "tools": format!("[{tool}]")});
    let expected = format!(
        "<BOS><TURN>system:Hi<END>{tool}<TURN>user:<end><turn>{{{{ 1 + 1 }}}}\u{fdd0}<END>\n<TURN>assistant:[{{% x %}}<eos>!<END>]"
    );
    assert_reads(&encoder, record, &[&expected]);
}

#[test]
fn a_template_that_rewrites_earlier_turns_gives_each_answer_its_own_sequence() {
    let folder = workspace();
    let with = |template: &str| {
        fs::write(folder.path().join("model/chat_template.jinja"), template).unwrap();
        Encoder::load(&model_in(&folder), Style::Plain).unwrap()
    };
    let (encoder, start) = (with(THINKING), "<TURN>user:a<END><TURN>assistant:");
    let both =
        [format!("{start}[(hm)b<END>]"), format!("{start}b<END><TURN>user:c<END><TURN>assistant:[()d<END>]")];
    assert_reads(&encoder, json!({"messages": turns(&["a", "(hm)b", "c", "d"])}), &[&both[0], &both[1]]);
    let record = json!({"messages": turns(&["a", "b"]), "chat_template_kwargs": {"enable_thinking": false}});
    assert_reads(&encoder, record.clone(), &[&format!("{start}()[b<END>]")]);

    let counting =
        with("{{ messages | length }}{% for message in messages %}{{ message.content }}{% endfor %}");
    let error = read(&counting, &lines([record]), 99, Overlong::Refuse).err().unwrap();
    assert!(format!("{error:#}").contains("does not put message 2 after the prompt"), "{error:#}");
}

#[test]
fn a_conversation_has_the_ids_that_transformers_gives_for_smollm() {
    let encoder = Encoder::load(&Source::new(SMOLLM).unwrap(), Style::Plain).unwrap();
    let record = json!({"messages": turns(&["2 + 3?", "It is 5.", "再加一?", "六"])});
    let Batch { inputs, targets, .. } =
        all_rows(&read(&encoder, &lines([record]), 99, Overlong::Refuse).unwrap());
    // From `apply_chat_template`, without the line break after the last turn.
    let expected = [
        1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712,
        8182, 2, 198, 1, 4093, 198, 34, 1232, 216, 35, 47, 2, 198, 1, 520, 9531, 198, 1589, 314, 216, 37, 30,
        2, 198, 1, 4093, 198, 33031, 231, 48046, 22924, 47, 2, 198, 1, 520, 9531, 198, 17086, 251, 2,
    ];
    assert_eq!([&inputs[..], &targets[targets.len() - 1..]].concat(), expected);
    assert_eq!(
        Vec::from_iter(targets.into_iter().filter(|&id| id >= 0)),
        [1589, 314, 216, 37, 30, 2, 17086, 251, 2]
    );
}

#[test]
fn a_long_text_has_the_ids_that_it_has_as_a_whole_for_smollm_and_across_words() {
    let folder = workspace();
    let (merging, words) = (model_in(&folder), json!({"▁": 0, "a": 1, "b": 2, "a▁": 3, "?": 4, "ab": 5}));
    // As Llama 2's, it adds a space before the text and may merge across words.
    let spaces = json!([{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]);
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "normalizer": {"type": "Sequence", "normalizers": spaces},
        "model": {"type": "BPE", "vocab": words, "merges": [["a", "▁"], ["a", "b"]], "unk_token": "?"},
    });
    tiny::write_json(&folder.path().join("model/tokenizer.json"), &tokenizer);
    let mixed = "Day 12345.  \r\n\r\n小明有五个苹果，他吃了两个。<|im_end|>it's e\u{301} 🙂\t";
    let texts = [
        mixed.repeat(5000),
        "ab a ba a ".repeat(20_000),
        "a ".repeat(70_000),
        "\r\n".repeat(70_000) + SAMPLE,
    ];
    for source in [Source::new(SMOLLM).unwrap(), merging] {
        let file = saved(format!("\u{feff}{} {}", texts.join("."), " \n".repeat(70_000)));
        let tokenizer = Tokenizer::load(&source).unwrap();
        let whole = Corpus::tokenize(&tokenizer, &read_text(file.path()).unwrap(), 512).unwrap();
        let streamed = Corpus::from_text(&tokenizer, file.path(), 512).unwrap();
        assert_eq!(streamed.fingerprint(), whole.fingerprint(), "{source}");
    }
}

#[test]
fn how_a_file_was_saved_does_not_matter() {
    let folder = workspace();
    let (source, text) = (model_in(&folder), format!("Ήλιος 灯塔\n{SAMPLE}").repeat(20));
    let encoder = Encoder::load(&source, Style::Plain).unwrap();
    let records = lines(text.lines().map(|line| json!({"text": line})));
    let ways = |clean: &str| {
        let line_ends = ["\r\n", "\r"].map(|end| clean.replace('\n', end));
        line_ends.into_iter().chain([
            format!("\u{feff}{clean}"),
            format!("\n \n{clean}\n\n"),
            clean.trim_end().into(),
        ])
    };
    let clean = Corpus::tokenize(&encoder.tokenizer, text.trim_end(), 500).unwrap().fingerprint();
    for way in ways(&text) {
        assert_eq!(
            Corpus::from_text(&encoder.tokenizer, saved(way).path(), 500).unwrap().fingerprint(),
            clean
        );
    }
    let of_records = |content: &str| read(&encoder, content, 500, Overlong::Refuse).unwrap().fingerprint();
    let clean = of_records(&records);
    for way in ways(&records).chain([records.replace('\n', "\n\t\n\u{feff}")]) {
        assert_eq!(of_records(&way), clean);
    }
}

/// Examples of 20 to 200 tokens, which start with their number.
fn numbered(count: usize, window: usize) -> Corpus {
    let records = (0..count)
        .map(|number| json!({"text": format!("{number:04}{}", "x".repeat(15 + number * 7919 % 181))}));
    read(
        &Encoder::load(&model_in(&workspace()), Style::Plain).unwrap(),
        &lines(records),
        window,
        Overlong::Refuse,
    )
    .unwrap()
}

fn numbers(corpus: &Corpus) -> Vec<usize> {
    shown(corpus).iter().map(|text| text["<BOS>[".len()..][..4].parse().unwrap()).collect()
}

#[test]
fn packing_keeps_each_example_once_near_its_place_and_wastes_little() {
    let corpus = numbered(5000, 256);
    let (mut order, batch) = (numbers(&corpus), all_rows(&corpus));
    let used: usize = batch.lengths.unwrap().iter().sum();
    assert!(
        used as f64 > 0.98 * batch.inputs.len() as f64 && batch.targets[used..].iter().all(|&id| id == -100)
    );
    assert!(order[0] == 0 && order.iter().enumerate().all(|(place, &number)| number <= place + 1000));
    order.sort_unstable();
    assert_eq!(order, Vec::from_iter(0..5000));
    assert_eq!((corpus.batch(0..0).shape, corpus.batch(0..0).tokens()), ([0, 256], 0));
}

#[test]
fn no_example_is_both_trained_on_and_held_out() {
    let rows = numbered(200, 256).rows();
    let (kept, held) = numbered(200, 256).hold_out(0.1).unwrap();
    assert_eq!((held.rows(), kept.rows() + held.rows()), ((rows + 5) / 10, rows));
    let mut both = [numbers(&kept), numbers(&held)].concat();
    both.sort_unstable();
    assert_eq!(both, Vec::from_iter(0..200));
    assert!([0.0, 1.0, f64::NAN, 0.999].iter().all(|&share| numbered(20, 256).hold_out(share).is_err()));
}

#[test]
fn the_fingerprint_sees_ids_masks_and_rows() {
    let encoder = Encoder::load(&model_in(&workspace()), Style::Plain).unwrap();
    let of = |(prompt, completion, window)| {
        let record = json!({"prompt": prompt, "completion": completion});
        read(&encoder, &lines(vec![record; 2]), window, Overlong::Refuse).unwrap().fingerprint()
    };
    let all = [("ab", "c", 8), ("ab", "d", 8), ("a", "bc", 8), ("ab", "c", 4)].map(of);
    assert_eq!(std::collections::HashSet::from(all).len(), all.len());
}

#[test]
fn an_example_that_does_not_fit_is_refused_unless_told_otherwise() {
    let encoder = Encoder::load(&model_in(&workspace()), Style::Plain).unwrap();
    let records =
        [json!({"text": "abc"}), json!({"text": "abcd"}), json!({"prompt": "1234567", "completion": "89"})];
    let with = |window, overlong| {
        read(&encoder, &lines(records.clone()), window, overlong).map(|corpus| shown(&corpus))
    };
    let error = with(4, Overlong::Refuse).unwrap_err().to_string();
    assert!(error.contains("line 2 needs 5 tokens") && error.contains("--seq-len 10 "), "{error}");
    assert_eq!(with(10, Overlong::Refuse).unwrap().len(), 3);
    assert_eq!(with(4, Overlong::Drop).unwrap(), ["<BOS>[abc<EOS>]"]);
    assert_eq!(
        with(4, Overlong::Split).unwrap(),
        ["<BOS>[abc<EOS>]", "<BOS>[abcd]", "d[<EOS>]", "8[9<EOS>]", "4567[8]"]
    );
}

fn write(folder: &Path, name: &str, content: impl AsRef<[u8]>) {
    fs::write(folder.join(name), content).unwrap();
}

#[test]
fn packed_examples_have_the_loss_that_they_have_alone() {
    let folder = workspace();
    let records = [("What is 2 + 3?", "5"), ("小明有几个苹果？", "三个。"), ("And 10 - 4?", "It is 6.")];
    let total = |records: &[(&str, &str)]| {
        let records =
            records.iter().map(|(question, answer)| json!({"question": question, "answer": answer}));
        write(folder.path(), "sums", lines(records));
        let flags = "--model model --data sums --prompt-field question --completion-field answer --chat --seq-len 140";
        let result = eval(folder.path(), flags);
        result["loss"].as_f64().unwrap() * result["tokens"].as_f64().unwrap()
    };
    let alone: f64 = records.chunks(1).map(total).sum();
    assert!((total(&records) / alone - 1.0).abs() < 1e-5);
}

#[test]
fn a_bad_line_is_named_before_training_starts() {
    let (folder, good) = (workspace(), lines(vec![json!({"text": "A good line."}); 4000]));
    let fails = |flags: &str, named: &[&str]| {
        let error = backfuse(folder.path(), &format!("finetune --model model --data {flags}")).unwrap_err();
        assert!(
            named.iter().all(|part| error.contains(part)) && !folder.path().join("runs").exists(),
            "{error}"
        );
    };
    let message = |role: &str, content: Value| {
        json!({"messages": [{"role": role, "content": content}, {"role": "assistant", "content": "a"}]})
            .to_string()
    };
    let cases: [(Vec<u8>, &str); _] = [
        (r#"{"text": "cut"#.into(), "at column 13"),
        (r#"[{"text": "a"}]"#.into(), "one whole object"),
        (b"{\"text\": \"caf\xe9\"}".into(), "not UTF-8"),
        (
            r#"{"question": "a", "answer": "b"}"#.into(),
            r#"["answer", "question"]. Name yours with --prompt-field"#,
        ),
        (r#"{"prompt": "a", "completion": 1.50}"#.into(), "`completion` is a number"),
        (r#"{"messages": "a"}"#.into(), "expected a list"),
        (r#"{"messages": []}"#.into(), "nothing can be learned"),
        (message("human", json!("a")).into(), "message 1 of `messages`: `role`"),
        (message("user", json!([{"text": "a"}])).into(), "`content` is not a string"),
        (message("developer", json!("a")).into(), "No developers"),
    ];
    for (line, cause) in cases {
        write(folder.path(), "data.jsonl", [good.as_bytes(), b"\n", &line, b"\n{"].concat());
        fails("data.jsonl", &["data.jsonl", "line 4002", cause]);
    }
    fails("data.jsonl --text-field body", &["line 1:", "`body` is missing"]);
    fails("text.txt --chat", &["--chat needs JSON Lines"]);
    write(folder.path(), "data.jsonl", "\n\n");
    fails("data.jsonl", &["no example"]);
    fs::remove_file(folder.path().join("model/tokenizer_config.json")).unwrap();
    fails("data.jsonl --chat", &["has no chat template"]);
}
