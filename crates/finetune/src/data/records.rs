//! JSON Lines: an example on each line.

use std::{collections::BTreeMap, ops::Range, path::Path};

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::{
    Value, context,
    value::{ValueKind, merge_maps},
};

use super::{Corpus, Encoder, encoder::Example, files::Blocks, map_in_parallel};

/// Templates leave out a message whose role they do not know, without a word.
const ROLES: [&str; 6] = ["system", "user", "assistant", "tool", "developer", "ipython"];

/// Where a line holds its example.
#[derive(Clone, Debug, PartialEq)]
pub enum Fields {
    /// A conversation, whose answers are learned.
    Messages(String),
    /// A prompt, and the completion that is learned: two strings, or two lists of messages.
    Pair(String, String),
    /// A text, all of which is learned.
    Text(String),
}

/// What becomes of an example that is longer than a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum Overlong {
    /// Stop, and say what length is needed
    #[default]
    Refuse,
    /// Leave it out
    Drop,
    /// Cut it into parts, each of which is read without the ones before
    Split,
}

impl Corpus {
    /// The file's examples, packed into rows of at most `window` tokens, and how many were too long. Without
    /// `fields`, each line has `messages`, or `prompt` and `completion`, or `text`.
    pub fn from_records(
        encoder: &Encoder,
        path: &Path,
        fields: Option<&Fields>,
        window: usize,
        overlong: Overlong,
    ) -> Result<(Corpus, usize)> {
        let encode = |(first_line, lines): (usize, String)| {
            let mut examples = Vec::new();
            for (number, line) in (first_line..).zip(lines.split('\n')) {
                // Files that were joined keep their byte-order marks.
                let line = line.trim_start_matches('\u{feff}');
                if !line.trim().is_empty() {
                    let encoded = Record::parse(line).and_then(|record| record.encode(encoder, fields));
                    let encoded = encoded.with_context(|| format!("line {number}"))?;
                    examples.extend(encoded.into_iter().map(|example| (number, example)));
                }
            }
            Ok(examples)
        };
        let mut all = Examples { window: window.max(1), overlong, ..Default::default() };
        map_in_parallel(Blocks::open(path)?.whole_lines(), encode, |examples| {
            examples.iter().for_each(|(line, example)| all.push(*line, example))
        })?;
        all.pack()
    }
}

#[derive(Default)]
struct Examples {
    window: usize,
    overlong: Overlong,
    ids: Vec<i32>,
    sequences: Vec<Range<usize>>,
    /// Lines and lengths.
    too_long: Vec<(usize, usize)>,
}

impl Examples {
    fn push(&mut self, line: usize, example: &[i32]) {
        // The last token is only predicted, so it takes no place in the row.
        let length = example.len().saturating_sub(1);
        if length > self.window {
            self.too_long.push((line, length));
            if self.overlong != Overlong::Split {
                return;
            }
        }
        for start in (0..length).step_by(self.window) {
            let part = &example[start..=length.min(start + self.window)];
            if part[1..].iter().any(|&id| id >= 0) {
                self.sequences.push(self.ids.len()..self.ids.len() + part.len() - 1);
                self.ids.extend(part);
            }
        }
    }

    fn pack(self) -> Result<(Corpus, usize)> {
        let Examples { window, overlong, ids, sequences, too_long } = self;
        if let Some((line, length)) = too_long.first()
            && (overlong == Overlong::Refuse || sequences.is_empty())
        {
            let longest = too_long.iter().fold(0, |longest, &(_, length)| length.max(longest));
            bail!(
                "line {line} needs {length} tokens, and --seq-len is {window}. Examples that do not fit: {}. \
                 Give --seq-len {longest} for all to fit, or see --overlong",
                too_long.len()
            );
        }
        ensure!(!sequences.is_empty(), "it has no example with a token to learn");
        Ok((Corpus::packed(ids, &sequences, window), too_long.len()))
    }
}

/// A line's fields, without those that are null: a table's export has every column on every line.
struct Record(BTreeMap<String, Value>);

impl Record {
    fn parse(line: &str) -> Result<Record> {
        let mut fields: BTreeMap<_, Value> = serde_json::from_str(line).map_err(|error| {
            // Its own line number is always 1.
            let cause = error.to_string().replace("at line 1 column", "at column");
            anyhow!("{cause}; JSON Lines has one whole object on each line")
        })?;
        fields.retain(|_, value| !value.is_none());
        Ok(Record(fields))
    }

    fn encode(&self, encoder: &Encoder, fields: Option<&Fields>) -> Result<Vec<Example>> {
        match &fields.cloned().map_or_else(|| self.usual_fields(), Ok)? {
            Fields::Text(text) => Ok(vec![encoder.text(&self.string(text)?)?]),
            Fields::Messages(messages) => {
                encoder.conversation(&self.messages(messages)?, 0, &self.variables()?)
            }
            Fields::Pair(prompt, completion) if self.get(prompt)?.kind() == ValueKind::Seq => {
                let (prompt, completion) = (self.messages(prompt)?, self.messages(completion)?);
                encoder.conversation(&[&prompt[..], &completion].concat(), prompt.len(), &self.variables()?)
            }
            Fields::Pair(prompt, completion) => {
                encoder.pair(&self.string(prompt)?, &self.string(completion)?, &self.variables()?)
            }
        }
    }

    fn usual_fields(&self) -> Result<Fields> {
        Ok(match ["messages", "prompt", "completion", "text"].map(|name| self.0.contains_key(name)) {
            [true, ..] => Fields::Messages("messages".into()),
            [_, true, true, _] => Fields::Pair("prompt".into(), "completion".into()),
            [.., true] => Fields::Text("text".into()),
            _ => bail!(
                "expected `messages`, or `prompt` and `completion`, or `text`, but the fields are {:?}. Name yours \
                 with --prompt-field and --completion-field, --text-field or --messages-field",
                self.0.keys()
            ),
        })
    }

    fn get(&self, name: &str) -> Result<&Value> {
        self.0
            .get(name)
            .with_context(|| format!("`{name}` is missing or null; the fields are {:?}", self.0.keys()))
    }

    /// A whole number counts, since it has only one spelling.
    fn string(&self, name: &str) -> Result<String> {
        let value = self.get(name)?;
        ensure!(
            value.as_str().is_some() || value.is_integer(),
            "`{name}` is a {}, expected a string",
            value.kind()
        );
        Ok(value.to_string())
    }

    fn messages(&self, name: &str) -> Result<Vec<Value>> {
        let list = self.get(name)?;
        ensure!(list.kind() == ValueKind::Seq, "`{name}` is a {}, expected a list of messages", list.kind());
        let check =
            |(number, message)| checked(&message).with_context(|| format!("message {number} of `{name}`"));
        (1..).zip(list.try_iter()?).map(check).collect()
    }

    /// What the line hands to the chat template beside the messages.
    fn variables(&self) -> Result<Value> {
        let tools = match self.0.get("tools").filter(|tools| tools.is_true()) {
            Some(tools) => {
                tools.as_str().map_or(Ok(tools.clone()), serde_json::from_str).context("`tools`")?
            }
            None => ().into(),
        };
        let more = self.0.get("chat_template_kwargs").cloned().unwrap_or_else(|| context! {});
        ensure!(
            more.kind() == ValueKind::Map,
            "`chat_template_kwargs` is a {}, expected an object",
            more.kind()
        );
        Ok(merge_maps([context! { tools }, more]))
    }
}

/// The message without its null fields, if no template would drop a part of it.
fn checked(message: &Value) -> Result<Value> {
    let field = |name| message.get_attr(name).unwrap_or_default();
    let (role, content) = (field("role"), field("content"));
    ensure!(
        role.as_str().is_some_and(|role| ROLES.contains(&role)),
        "`role` is {role:?}, expected one of {ROLES:?}"
    );
    let only_calls_tools = (content.is_none() || content.is_undefined()) && field("tool_calls").is_true();
    ensure!(content.as_str().is_some() || only_calls_tools, "`content` is not a string");
    let entries = message.try_iter()?.filter_map(|key| Some((key.clone(), message.get_item(&key).ok()?)));
    Ok(Value::from_pairs(entries.filter(|(_, value)| !value.is_none())))
}
