//! The sharding rule of cross entropy. The thirteen cases of the first two tests are those that Paddle lists.

use backfuse_shard::{
    Mapping,
    xent::{Attributes, Mappings, forward, gradient, reverse},
};

const PLAIN: Attributes = Attributes { axis: -1, soft_label: false, use_softmax: true };
const SOFT: Attributes = Attributes { soft_label: true, ..PLAIN };
const MIDDLE: Attributes = Attributes { axis: 1, ..PLAIN };
const SOFT_MIDDLE: Attributes = Attributes { axis: 1, ..SOFT };
const PROBABILITIES: Attributes = Attributes { use_softmax: false, ..MIDDLE };

/// A digit is a mesh dimension, and a dash an axis that is not split.
fn mapping(axes: &str) -> Mapping {
    axes.chars().map(|axis| axis.to_digit(10).map(|dimension| dimension as usize)).collect()
}

fn mappings(all: [&str; 4]) -> Mappings {
    let [logits, labels, softmax, loss] = all.map(mapping);
    Mappings { logits, labels, softmax, loss }
}

#[test]
fn forward_merges_the_inputs() {
    let cases = [
        (PLAIN, "1--", "-0-", Some(["10-"; 4])),
        (PLAIN, "--0", "---", Some(["--0", "---", "--0", "---"])),
        (PLAIN, "--0", "1--", Some(["1-0", "1--", "1-0", "1--"])),
        (SOFT, "--0", "1--", None),
        (MIDDLE, "1-0", "---", Some(["1-0"; 4])),
        (MIDDLE, "-0-", "1--", None),
        (PROBABILITIES, "1-0", "---", Some(["1-0", "1-0", "", "1-0"])),
    ];
    for (attributes, logits, labels, expected) in cases {
        assert_eq!(forward(attributes, &mapping(logits), &mapping(labels)).ok(), expected.map(mappings));
    }
}

#[test]
fn reverse_merges_the_outputs() {
    let cases = [
        (PLAIN, "10-", "10-", ["10-"; 4]),
        (PLAIN, "--0", "---", ["--0", "---", "--0", "---"]),
        (PLAIN, "--0", "1--", ["1-0", "1--", "1-0", "1--"]),
        (SOFT_MIDDLE, "1-0", "1--", ["1-0"; 4]),
        (SOFT_MIDDLE, "10-", "1--", ["1--"; 4]),
        (SOFT, "1--", "1-0", ["1--"; 4]),
    ];
    for (attributes, softmax, loss, expected) in cases {
        assert_eq!(reverse(attributes, &mapping(softmax), &mapping(loss)), Ok(mappings(expected)));
    }
}

#[test]
fn the_gradient_has_its_classes_whole() {
    assert_eq!(gradient(PLAIN, &mapping("1--"), &mapping("--0"), &mapping("---")), Ok(mappings(["1--"; 4])));
    assert_eq!(gradient(MIDDLE, &mapping("---"), &mapping("1--"), &mapping("--0")), Ok(mappings(["1-0"; 4])));
}

#[test]
fn conflicts_are_settled_in_order_or_refused() {
    let merged = |attributes, logits, labels| forward(attributes, &mapping(logits), &mapping(labels)).ok();
    assert_eq!(merged(PLAIN, "-0-", "0--"), Some(mappings(["-0-"; 4])));
    assert_eq!(merged(PLAIN, "0--", "1--"), None);
    assert_eq!(merged(PLAIN, "0--", "0-"), None);
    assert_eq!(merged(SOFT, "---", "--0"), None);
    assert_eq!(merged(Attributes { axis: -1, ..PROBABILITIES }, "--0", "---"), None);
    assert_eq!(merged(Attributes { axis: 3, ..PLAIN }, "---", "---"), None);
    assert_eq!(reverse(PROBABILITIES, &[], &mapping("1-0")), Ok(mappings(["1-0", "1-0", "", "1-0"])));
}
