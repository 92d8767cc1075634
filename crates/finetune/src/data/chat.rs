//! A model's chat template, rendered as transformers renders it.

use anyhow::{Context, Result};
use minijinja::{
    Environment, Error, ErrorKind, Value, context,
    syntax::SyntaxConfig,
    value::{Kwargs, merge_maps},
};
use regex::Regex;

const NAME: &str = "chat_template";

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// `tokens` are the variables such as `bos_token`.
    pub fn new(template: &str, tokens: impl Iterator<Item = (String, String)>) -> Result<ChatTemplate> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", tojson);
        // As in Python. Qwen3-Coder's template asks this of its tools.
        environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(Error::new(ErrorKind::InvalidOperation, message))
        });
        tokens.for_each(|(name, token)| environment.add_global(name, token));
        // transformers' own `generation` block marks the answers, which are found here without it.
        let generation = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")?;
        environment
            .add_template_owned(NAME, generation.replace_all(template, "${1}with${2}").into_owned())?;
        Ok(ChatTemplate(environment))
    }

    /// With `add_generation_prompt`, the text goes on to where the assistant's next answer starts.
    pub fn render(
        &self,
        messages: &[Value],
        add_generation_prompt: bool,
        variables: &Value,
    ) -> Result<String> {
        let defaults = context! { tools => (), documents => () };
        let fixed = context! { messages => messages.to_vec(), add_generation_prompt };
        let variables = merge_maps([defaults, variables.clone(), fixed]);
        self.0.get_template(NAME)?.render(variables).context("the model's chat template failed")
    }
}

/// Jinja's filter escapes four characters for HTML, and transformers' does not.
fn tojson(value: &Value, indent: Option<Value>, options: Kwargs) -> Result<String, Error> {
    if options.get::<Option<bool>>("ensure_ascii")? == Some(true) {
        return Err(Error::new(ErrorKind::InvalidOperation, "tojson's ensure_ascii is not implemented"));
    }
    let unescape = |text: &str| {
        let escapes = [(r"\u003c", "<"), (r"\u003e", ">"), (r"\u0026", "&"), (r"\u0027", "'")];
        escapes.iter().fold(text.to_owned(), |text, (escape, plain)| text.replace(escape, plain))
    };
    let json = minijinja::filters::tojson(value, indent, options)?.to_string();
    Ok(json.split(r"\\").map(unescape).collect::<Vec<_>>().join(r"\\"))
}
