//! The `backfuse` program.

mod commands;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use tracing_subscriber::{EnvFilter, fmt::format::FmtSpan};

/// Evaluate and fine-tune Llama-style language models
#[derive(Parser)]
#[command(name = "backfuse", version)]
enum Command {
    /// List this machine's devices
    Devices,
    /// Print a model's mean loss on a text file
    Eval(commands::eval::Options),
    /// Train a LoRA adapter, or all weights
    Finetune(commands::finetune::Options),
    /// Continue or answer a prompt, with the likeliest token each time
    Generate(commands::generate::Options),
}

fn main() -> ExitCode {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "off,backfuse=warn".into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_span_events(FmtSpan::CLOSE)
        .with_writer(std::io::stderr)
        .init();
    let (matches, mut status) = (Command::command().get_matches(), ExitCode::SUCCESS);
    let outcome = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Devices => commands::devices(),
        Command::Eval(options) => commands::eval::run(&options),
        Command::Finetune(options) => {
            let flags = matches.subcommand_matches("finetune").expect("it is the subcommand");
            commands::finetune::run(options, flags).map(|ended| status = ended)
        }
        Command::Generate(options) => commands::generate::run(&options),
    };
    outcome.and_then(|()| Ok(backfuse::ascend::shutdown()?)).map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| status,
    )
}
