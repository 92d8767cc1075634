//! Against transformers' figures for the real model, which these tests download.

use backfuse::DType;
use backfuse_finetune::{
    Source,
    data::{Corpus, Tokenizer},
    model::{Config, Model},
    train::Trainer,
};

use crate::{backfuse, eval, logged_losses};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M";
const SENTENCE: &str = "The capital of France is Paris, and the capital of Japan is Tokyo.";

#[test]
fn loss_and_gradient_norm_match_transformers() {
    let source = Source::new(MODEL).unwrap();
    let batch = Corpus::tokenize(&Tokenizer::load(&source).unwrap(), SENTENCE, 128).unwrap().batch(0..1);
    assert_eq!(batch.tokens(), 14);
    for device in backfuse_tests::devices().unwrap() {
        let config = Config::parse(&source.json("config.json").unwrap()).unwrap();
        let report =
            Trainer::new(Model::load(&source, config, DType::F32, device).unwrap(), Default::default())
                .unwrap()
                .step(std::slice::from_ref(&batch), 0.0)
                .unwrap()
                .wait()
                .unwrap();
        println!("{device}: {report:?}");
        assert!((report.loss - 2.30255).abs() < 1e-4 && (report.grad_norm / 65.685 - 1.0).abs() < 1e-3);
    }
}

#[test]
fn the_first_command_lowers_the_loss_and_leaves_an_adapter() {
    let folder = tempfile::tempdir().unwrap();
    backfuse(folder.path(), "finetune").unwrap();
    let losses = logged_losses(&folder.path().join("runs/1"));
    assert!(losses[losses.len() - 1] < losses[0] - 0.5, "{losses:?}");

    std::fs::write(folder.path().join("text.txt"), &backfuse_finetune::data::SAMPLE[..1000]).unwrap();
    let loss = |more: &str| {
        eval(folder.path(), &format!("--model {MODEL} --data text.txt --seq-len 128{more}"))["loss"]
            .as_f64()
            .unwrap()
    };
    assert!(loss(" --adapter runs/1") < loss("") - 0.5);
}
