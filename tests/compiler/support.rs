//! The tables of `docs/ops.md`, made by lowering the cases that the other modules run.

use std::collections::BTreeSet;
use std::fmt::Write;

use tensorkiln_ir::{Device, Plan, Target};

use crate::case::{Case, weight_types};
use crate::{matmul, ops, plan, recurrence};

const MARK: &str = "<!-- tests/compiler/support.rs writes all that follows. -->\n";

/// A row of a table: what `describe` says of the case's plan for each target.
fn row(title: &str, case: &Case, targets: &[&str], describe: fn(&Plan) -> String) -> String {
    let cell = |name: &&str| {
        let plan = tensorkiln::lower(&case.graph, &Target::built_in(name).unwrap(), &case.options);
        let plan = plan.unwrap();
        assert_eq!(plan::faults(&plan), [""; 0], "{}@{name}", case.name);
        describe(&plan)
    };
    format!(
        "| {title} | {} |\n",
        Vec::from_iter(targets.iter().map(cell)).join(" | ")
    )
}

fn heading(text: &mut String, title: &str, first: &str, targets: &[&str]) {
    let (names, rule) = (targets.join("` | `"), "---|".repeat(targets.len() + 1));
    write!(text, "\n### {title}\n\n| {first} | `{names}` |\n|{rule}\n").unwrap();
}

fn devices(plan: &Plan) -> String {
    let name = |device| if device == Device::Cpu { "CPU" } else { "GPU" };
    let names = BTreeSet::from_iter(plan.kernels.iter().map(|kernel| name(kernel.device)));
    Vec::from_iter(names).join(", ")
}

fn tiers(plan: &Plan) -> String {
    let mut names = Vec::from_iter(plan.kernels.iter().map(|k| k.config.tier.to_string()));
    names.dedup();
    names.join(", ")
}

#[test]
fn the_documented_tables_are_current() {
    let mut text = String::from(MARK);
    let targets = ["x86-64", "vulkan-min", "h100"];
    heading(&mut text, "Where ops run", "ops", &targets);
    for (family, (_, ops)) in ops::FAMILIES.iter().enumerate() {
        let names = Vec::from_iter(ops.iter().map(|op| op.0)).join("; ");
        text += &row(
            &names,
            &ops::case(family, ops::VARIANTS[0]),
            &targets,
            devices,
        );
    }
    for rule in recurrence::RULES {
        let (title, case) = (
            format!("recurrence, {}", rule.0),
            recurrence::case(rule, [2, 1, 64, 64]),
        );
        text += &row(&title, &case, &targets, devices);
    }
    let targets = ["avx2", "amx", "vulkan-min", "gcn", "rdna3", "h100"];
    heading(
        &mut text,
        "The tier of a matmul, for 1 row and for 512",
        "weights",
        &targets,
    );
    for dtype in weight_types() {
        let case = matmul::plain(dtype, "support", [512, 1024, 1024]).rows(&[1, 512], &[]);
        text += &row(&dtype.to_string(), &case, &targets, tiers);
    }

    let (manual, documented) = include_str!("../../docs/ops.md").split_once(MARK).unwrap();
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        return std::fs::write("docs/ops.md", format!("{manual}{text}")).unwrap();
    }
    assert!(
        text.strip_prefix(MARK) == Some(documented),
        "INSTA_UPDATE=always would write:\n{text}"
    );
}
