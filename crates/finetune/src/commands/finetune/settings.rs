//! A run's flags as text, which is how `run.json` keeps them for `--resume`.

use std::path::{self, Path};

use anyhow::{Context, Result, bail};
use backfuse_finetune::run::{Flags, Record};
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, parser::ValueSource};

use super::Options;

/// These may move, since what they name is known by its fingerprint.
const PATHS: [&str; 4] = ["model", "data", "eval-data", "init-adapter"];

/// The others that a resumed run may change. Of the first two, the product is checked.
const FREE: [&str; 9] = [
    "batch",
    "accumulate",
    "steps",
    "device",
    "deterministic",
    "recompute",
    "eval-every",
    "save-every",
    "merge",
];

/// The flags that were typed, without those that say which run is meant.
pub fn given(matches: &ArgMatches) -> Flags {
    collect(matches, |source| source == ValueSource::CommandLine)
}

/// As [`given`], with the defaults of the others.
pub fn with_defaults(matches: &ArgMatches) -> Flags {
    collect(matches, |_| true)
}

/// Whether `flags` ask for the result that the run has written.
pub fn are_fulfilled(record: &Record, flags: &Flags) -> bool {
    record.finished && ["steps", "merge"].iter().all(|&name| flags.get(name) == record.flags.get(name))
}

/// The steps of a finished run, which may have no checkpoint to tell them.
pub fn steps_finished(record: &Record) -> Option<usize> {
    record.flags.get("steps").filter(|_| record.finished)?.parse().ok()
}

/// The options and flags of the run that `recorded` describes, with those changes in `given` that it allows.
pub fn resumed(recorded: &Flags, given: Flags) -> Result<(Options, Flags)> {
    let mut flags = recorded.clone();
    for (name, value) in given {
        match recorded.get(&name) {
            _ if PATHS.contains(&&*name) || FREE.contains(&&*name) => drop(flags.insert(name, value)),
            Some(earlier) if is_same(earlier, &value) => {}
            Some(earlier) => bail!("--{name} is {value}, but the run was started with {earlier}"),
            None => bail!("the run was started without --{name}"),
        }
    }
    let command = Options::command().no_binary_name(true);
    let is_switch =
        |name: &str| command.get_arguments().any(|arg| arg.get_long() == Some(name) && is_switch(arg));
    let word = |(name, value): (&String, _)| {
        if is_switch(name) { format!("--{name}") } else { format!("--{name}={value}") }
    };
    let words = Vec::from_iter(flags.iter().map(word));
    let options = command.try_get_matches_from(words).and_then(|matches| Options::from_arg_matches(&matches));
    Ok((options.context("taking the run's settings")?, flags))
}

fn collect(matches: &ArgMatches, is_wanted: impl Fn(ValueSource) -> bool) -> Flags {
    let flag = |arg: &Arg| {
        let name = arg.get_long().filter(|name| !["out", "resume"].contains(name))?;
        let id = Some(arg.get_id().as_str()).filter(|id| matches.value_source(id).is_some_and(&is_wanted))?;
        let mut value = matches.get_raw(id)?.next()?.to_string_lossy().into_owned();
        // The run may be resumed from another working folder.
        if PATHS.contains(&name) && Path::new(&value).exists() {
            value = path::absolute(&value).map_or(value, |path| path.to_string_lossy().into());
        }
        (!is_switch(arg) || value == "true").then(|| (name.to_owned(), value))
    };
    Options::command().get_arguments().filter_map(flag).collect()
}

fn is_switch(arg: &Arg) -> bool {
    !arg.get_action().takes_values()
}

/// 5e-4 is 0.0005, but two seeds that round to one float differ.
fn is_same(a: &str, b: &str) -> bool {
    match (a.parse::<u64>(), b.parse::<u64>()) {
        (Ok(a), Ok(b)) => a == b,
        _ => a == b || a.parse::<f64>().is_ok_and(|a| b.parse() == Ok(a)),
    }
}
