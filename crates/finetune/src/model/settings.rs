//! Reading a JSON file of settings so that every error names its setting.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A JSON object.
pub struct Settings(Map<String, Value>);

impl Settings {
    /// `given`, with each of the `defaults` for what is absent so far.
    pub fn new(given: &Value, defaults: &[Value]) -> Result<Settings> {
        let mut all = given.as_object().context("the settings are not a JSON object")?.clone();
        for (name, value) in defaults.iter().filter_map(Value::as_object).flatten() {
            all.entry(name).or_insert_with(|| value.clone());
        }
        Ok(Settings(all))
    }

    /// An absent setting reads as null.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        T::deserialize(value).with_context(|| format!("`{name}` is {value}"))
    }

    /// A whole number from 1 to `most`.
    pub fn size(&self, name: &str, most: usize) -> Result<usize> {
        let size = self.get(name)?;
        ensure!((1..=most).contains(&size), "`{name}` is {size}, expected a number from 1 to {most}");
        Ok(size)
    }

    /// Whether the setting is there and not null.
    pub fn has(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| !value.is_null())
    }

    /// Fails unless the setting is absent, null or one of the `implemented` values.
    pub fn require(&self, name: &str, implemented: &[Value]) -> Result<()> {
        let given: Value = self.get(name)?;
        let equals = |value: &Value| *value == given || given.is_number() && given.as_f64() == value.as_f64();
        let choices = Vec::from_iter(implemented.iter().map(Value::to_string)).join(" or ");
        ensure!(
            given.is_null() || implemented.iter().any(equals),
            "`{name}` is {given}, and only {choices} is implemented"
        );
        Ok(())
    }

    /// Fails if a setting that is not `known` is turned on: not null, false or empty.
    pub fn refuse_others(&self, known: &[&str]) -> Result<()> {
        for (name, value) in self.0.iter().filter(|(name, _)| !known.contains(&name.as_str())) {
            let is_off = match value {
                Value::Array(items) => items.is_empty(),
                Value::Object(entries) => entries.is_empty(),
                _ => value.is_null() || *value == false,
            };
            ensure!(is_off, "`{name}` is {value}, which is not implemented");
        }
        Ok(())
    }
}
