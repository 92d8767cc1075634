//! From prompts, answers and conversations to token ids, alike for training and for generating.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::{Value, context, value::ValueKind};
use serde_json::Value as Json;

use super::{Tokenizer, chat::ChatTemplate};
use crate::Source;

/// How a prompt that is a plain string reaches the model.
#[derive(Clone, Debug, Default)]
pub enum Style {
    /// As it is.
    #[default]
    Plain,
    /// As the user's message in the model's chat template.
    Chat {
        /// The message before it.
        system: Option<String>,
    },
}

/// A sequence of ids, with `!id` for each token that is read but not learned.
pub(super) type Example = Vec<i32>;

/// A model's tokenizer with its chat template and its end tokens.
pub struct Encoder {
    /// The model's tokenizer.
    pub tokenizer: Arc<Tokenizer>,
    style: Style,
    /// A missing or broken template matters only to those who use it.
    template: Result<ChatTemplate>,
    /// The tokenizer's own end token, if it has one, is the first.
    ends_of_text: Vec<i32>,
    end_of_turn: Option<i32>,
}

impl Encoder {
    /// Reads the model's tokenizer and what its configuration files say about it.
    pub fn load(source: &Source, style: Style) -> Result<Encoder> {
        Encoder::around(Tokenizer::load(source)?.into(), source, style)
    }

    /// As [`Encoder::load`], with a tokenizer that has been read.
    pub fn around(tokenizer: Arc<Tokenizer>, source: &Source, style: Style) -> Result<Encoder> {
        let optional = |file| source.find(file)?.map_or(Ok(Json::Null), |_| source.json::<Json>(file));
        let settings = optional("tokenizer_config.json")?;
        let mut ends_of_text =
            Vec::from_iter(spelling(&settings["eos_token"]).and_then(|eos| tokenizer.id(eos)));
        for file in ["generation_config.json", "config.json"] {
            let ids = &optional(file)?["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            ends_of_text.extend(ids.iter().filter_map(|id| i32::try_from(id.as_u64()?).ok()));
        }
        let template = load_template(source, &settings);
        let end_of_turn = template.as_ref().ok().and_then(|template| end_of_turn(template, &tokenizer));
        let encoder = Encoder { tokenizer, style, template, ends_of_text, end_of_turn };
        if let Style::Chat { .. } = encoder.style {
            encoder.template()?;
        }
        Ok(encoder)
    }

    /// Whether the model has a chat template that can be used.
    pub fn has_template(&self) -> bool {
        self.template.is_ok()
    }

    /// Whether the model is done once it has written this token.
    pub fn is_end(&self, id: i32) -> bool {
        self.ends_of_text.contains(&id) || self.end_of_turn == Some(id)
    }

    /// What the model reads before it answers.
    pub fn prompt(&self, prompt: &str) -> Result<Vec<i32>> {
        let Some(messages) = self.as_messages(prompt) else { return self.framed(prompt) };
        let messages: Vec<_> = messages.iter().map(|message| self.escape(message)).collect();
        self.tokenizer.encode_escaped(&self.template()?.render(&messages, true, &context! {})?)
    }

    /// A text, all of which is learned, and the end token.
    pub(super) fn text(&self, text: &str) -> Result<Example> {
        let mut ids = self.framed(text)?;
        ids.extend(self.ends_of_text.first().filter(|&end| ids.last() != Some(end)));
        Ok(ids)
    }

    /// A prompt, and what is learned after it. `variables` are for the template.
    pub(super) fn pair(&self, prompt: &str, completion: &str, variables: &Value) -> Result<Vec<Example>> {
        if let Some(mut messages) = self.as_messages(prompt) {
            messages.push(message("assistant", completion));
            return self.conversation(&messages, 0, variables);
        }
        // Encoded as one text, so a token that spans the two counts as the completion's.
        let mut ids = self.text(&[prompt, completion].concat())?;
        let start = common_prefix(&self.framed(prompt)?, &ids);
        ids[..start].iter_mut().for_each(|id| *id = !*id);
        Ok(vec![ids])
    }

    /// Learns the assistant's messages from number `first` on, each after the prompt that the model would read
    /// before writing it. That takes one sequence, unless the template rewrites earlier turns.
    pub(super) fn conversation(
        &self,
        messages: &[Value],
        first: usize,
        variables: &Value,
    ) -> Result<Vec<Example>> {
        let messages: Vec<_> = messages.iter().map(|message| self.escape(message)).collect();
        let (variables, mut examples) = (self.escape(variables), Vec::<Example>::new());
        for index in first.max(1)..messages.len() {
            if messages[index].get_attr("role")?.as_str() != Some("assistant") {
                continue;
            }
            let (mut ids, start) = self.last_answer(&messages[..=index], &variables)?;
            let continues = |last: &mut Example| {
                last.len() <= start && last.iter().zip(&ids).all(|(&old, &new)| old.max(!old) == new)
            };
            let known = examples.pop_if(continues).unwrap_or_default();
            ids[..start].iter_mut().for_each(|id| *id = !*id);
            ids[..known.len()].copy_from_slice(&known);
            examples.push(ids);
        }
        ensure!(
            !examples.is_empty(),
            "no message of the assistant follows another, so nothing can be learned"
        );
        Ok(examples)
    }

    /// The ids up to the end of the last message, and where the assistant's own part of it starts.
    fn last_answer(&self, messages: &[Value], variables: &Value) -> Result<(Vec<i32>, usize)> {
        let encode = |count, add_generation_prompt| {
            let text = self.template()?.render(&messages[..count], add_generation_prompt, variables)?;
            self.tokenizer.encode_escaped(&text)
        };
        let count = messages.len();
        let (prompt, mut ids) = (encode(count - 1, true)?, encode(count, false)?);
        let start = common_prefix(&prompt, &ids);
        // The two may part within the answer's heading. Any earlier, and the user's words would be learned.
        ensure!(
            start < ids.len()
                && (start == prompt.len() || start >= common_prefix(&prompt, &encode(count - 1, false)?)),
            "the model's chat template does not put message {count} after the prompt that it gives for it"
        );
        if let Some(end) = ids[start..].iter().position(|&id| self.is_end(id)) {
            ids.truncate(start + end + 1);
        }
        Ok((ids, start))
    }

    fn template(&self) -> Result<&ChatTemplate> {
        self.template.as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    fn as_messages(&self, prompt: &str) -> Option<Vec<Value>> {
        let Style::Chat { system } = &self.style else { return None };
        Some(system.iter().map(|system| message("system", system)).chain([message("user", prompt)]).collect())
    }

    /// With the tokenizer's start token, unless the text spells it already.
    fn framed(&self, text: &str) -> Result<Vec<i32>> {
        let ([start, _], ids) = (self.tokenizer.frame(), self.tokenizer.encode(text)?);
        Ok(if ids.starts_with(&start) { ids } else { [start, ids].concat() })
    }

    /// Keeps every string in `value` from passing for the template's own special tokens.
    fn escape(&self, value: &Value) -> Value {
        let items = value.try_iter().into_iter().flatten();
        let entry = |key| (self.escape(&key), self.escape(&value.get_item(&key).unwrap_or_default()));
        match (value.as_str(), value.kind()) {
            (Some(text), _) => self.tokenizer.escape(text).into(),
            (_, ValueKind::Seq) => items.map(|item| self.escape(&item)).collect(),
            (_, ValueKind::Map) => Value::from_pairs(items.map(entry)),
            _ => value.clone(),
        }
    }
}

fn message(role: &str, content: &str) -> Value {
    context! { role, content }
}

fn common_prefix(first: &[i32], second: &[i32]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}

/// A token in `tokenizer_config.json`.
fn spelling(token: &Json) -> Option<&str> {
    token.as_str().or(token["content"].as_str())
}

fn load_template(source: &Source, settings: &Json) -> Result<ChatTemplate> {
    let template = match (source.find("chat_template.jinja")?, &settings["chat_template"]) {
        (Some(path), _) => Some(std::fs::read_to_string(path)?),
        (_, Json::Array(named)) => named
            .iter()
            .find(|one| one["name"] == "default")
            .and_then(|one| one["template"].as_str())
            .map(Into::into),
        (_, template) => template.as_str().map(Into::into),
    };
    let template = template.with_context(|| {
        format!("{source} has no chat template, in chat_template.jinja or in tokenizer_config.json")
    })?;
    let tokens = (settings.as_object().into_iter().flatten())
        .filter(|(name, _)| name.ends_with("_token"))
        .filter_map(|(name, token)| Some((name.clone(), spelling(token)?.to_owned())));
    ChatTemplate::new(&template, tokens).with_context(|| format!("reading the chat template of {source}"))
}

/// The first special token after an answer. A base model's configuration seldom lists it as an end token.
fn end_of_turn(template: &ChatTemplate, tokenizer: &Tokenizer) -> Option<i32> {
    const ANSWER: &str = "The answer.";
    let messages = [message("user", "A question?"), message("assistant", ANSWER)];
    let text = template.render(&messages, false, &context! {}).ok()?;
    tokenizer.encode(text.rsplit_once(ANSWER)?.1).ok()?.into_iter().find(|&id| tokenizer.is_special(id))
}
