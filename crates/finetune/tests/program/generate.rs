use std::fs;

use serde_json::json;

use crate::{backfuse, data, tiny};

#[test]
fn smollm_writes_what_transformers_writes() {
    let flags = "generate --model HuggingFaceTB/SmolLM2-135M --max-tokens 12 --prompt 你好，世界。你好，";
    // Most of these characters take two tokens.
    assert_eq!(backfuse(&std::env::temp_dir(), flags).unwrap(), "我好，我好，我\n");
}

#[test]
fn a_trained_model_gives_the_answers_and_stops() {
    let (folder, pairs) = (data::workspace(), [("2+3=", "five"), ("4+4=", "eight"), ("三加四", "七个")]);
    let records = pairs.map(|(prompt, completion)| json!({"prompt": prompt, "completion": completion}));
    fs::write(folder.path().join("sums.jsonl"), data::lines(records)).unwrap();
    let run = |args: String| backfuse(folder.path(), &args).unwrap();
    for (style, out) in [("--chat --system Add ", "chat"), ("", "plain")] {
        run(format!(
            "finetune --model model --data sums.jsonl {style}--lr 3e-3 --steps 100 --dtype f32 --out {out}"
        ));
        for (prompt, completion) in pairs {
            let answer = run(format!("generate --model model --adapter {out} {style}--prompt {prompt}"));
            assert_eq!(answer, format!("{completion}\n"));
        }
    }
    let adapted = "generate --model model --adapter plain --prompt 4+4=";
    assert_eq!(run(format!("{adapted} --max-tokens 2")), "ei\n");
    tiny::write_json(
        &folder.path().join("model/generation_config.json"),
        &json!({"eos_token_id": [0, b'h']}),
    );
    assert_eq!(run(adapted.into()), "eig\n");
}

#[test]
fn a_prompt_must_fit_the_model() {
    let folder = tiny::workspace();
    let generate = |more: &str| backfuse(folder.path(), &format!("generate --model model --prompt={more}"));
    assert!(generate("").unwrap_err().contains("has 0 tokens"));
    assert!(generate(&"a".repeat(257)).unwrap_err().contains("expected 1 to 256"));
    assert!(generate("a --chat").unwrap_err().contains("has no chat template"));
    assert_eq!(generate(&"a".repeat(256)).unwrap().split_whitespace().count(), 1);
}
