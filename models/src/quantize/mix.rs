//! Which format each tensor gets. The mixes are llama.cpp's, so a name means the same file size.

use std::str::FromStr;

use tensorkiln_ir::{DType, Type};

use crate::{Error, Model, Result};

/// Each mix's name, its `general.file_type`, and the format of most of its tensors.
const MIXES: &[(&str, u32, &str)] = &[
    ("f32", 0, "f32"),
    ("f16", 1, "f16"),
    ("bf16", 32, "bf16"),
    ("q8_0", 7, "q8_0"),
    ("q6_k", 18, "q6_k"),
    ("q5_k_m", 17, "q5_k"),
    ("q5_k_s", 16, "q5_k"),
    ("q5_1", 9, "q5_1"),
    ("q5_0", 8, "q5_0"),
    ("q4_k_m", 15, "q4_k"),
    ("q4_k_s", 14, "q4_k"),
    ("q4_1", 3, "q4_1"),
    ("q4_0", 2, "q4_0"),
    ("iq4_nl", 25, "iq4_nl"),
    ("iq4_xs", 30, "iq4_xs"),
    ("q3_k_l", 13, "q3_k"),
    ("q3_k_m", 12, "q3_k"),
    ("q3_k_s", 11, "q3_k"),
    ("q2_k", 10, "q2_k"),
];

/// A choice of formats for a whole model, parsed from a name such as `q4_k_m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix(usize);

impl FromStr for Mix {
    type Err = Error;

    /// Ignores case, and takes `q4_k` for `q4_k_m`.
    fn from_str(name: &str) -> Result<Self> {
        let lower = name.to_lowercase();
        let named = |known: &str| known == lower || known.strip_suffix("_m") == Some(&lower);
        Mix::names().position(named).map(Mix).ok_or_else(|| {
            let known = Mix::names().collect::<Vec<_>>().join(", ");
            Error::Invalid(format!("`{name}` is not one of {known}"))
        })
    }
}

/// What a tensor's format depends on.
struct Place<'a> {
    /// Its name without the layer and `.weight`. The matrix of the logits is always `output`.
    role: &'a str,
    layer: usize,
    layers: usize,
    /// Whether four heads or more share their values, which makes finer values cheap.
    grouped: bool,
    /// Whether the model is like Mixtral, whose attention is too small to be worth shrinking.
    eight_experts: bool,
    width: usize,
}

impl Mix {
    /// Every mix, largest first.
    pub fn names() -> impl Iterator<Item = &'static str> {
        MIXES.iter().map(|row| row.0)
    }

    pub(super) fn file_type(self) -> u32 {
        MIXES[self.0].1
    }

    /// The name and the new type of each tensor.
    pub(super) fn types(self, model: &Model) -> Vec<(&String, Type)> {
        let tensors = &model.gguf.tensors.0;
        let count = |key: &str| {
            let key = format!("{}.{key}", model.architecture());
            model.gguf.metadata.get::<usize>(&key).ok().flatten()
        };
        let heads = count("attention.head_count").zip(count("attention.head_count_kv"));
        let tied = !tensors.contains_key("output.weight");
        let mut types = Vec::new();
        for (name, stored) in tensors {
            let (layer, role) = match name.split('.').collect::<Vec<_>>()[..] {
                ["blk", layer, role, "weight"] if !is_delicate(role) => (
                    layer.parse().unwrap_or(0),
                    role.trim_end_matches("_exps").trim_end_matches("_shexp"),
                ),
                ["token_embd", "weight"] if tied => (0, "output"),
                [role @ ("token_embd" | "output"), "weight"] => (0, role),
                _ => (0, ""),
            };
            let format = match stored.ty.bounds()[..] {
                [.., _, width] if !role.is_empty() => self.format(&Place {
                    role,
                    layer,
                    layers: count("block_count").unwrap_or(0),
                    grouped: heads.is_some_and(|(queries, keys)| queries / 4 >= keys),
                    eight_experts: count("expert_count") == Some(8),
                    width,
                }),
                _ => "f32",
            };
            let (dtype, shape) = (dtype(format), stored.ty.shape.clone());
            types.push((name, Type { dtype, shape }));
        }
        types
    }

    fn format(self, place: &Place<'_>) -> &'static str {
        let Place { layer, layers, .. } = *place;
        let (mix, _, base) = MIXES[self.0];
        let early = layer < layers / 8;
        let sensitive = early || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
        let values = matches!(place.role, "attn_v" | "attn_qkv");
        let down = place.role == "ffn_down";
        let projection = place.role == "attn_output";
        let wanted = match mix {
            "f32" | "f16" | "bf16" | "q8_0" => base,
            _ if place.role == "output" => "q6_k",
            _ if place.eight_experts && (values || place.role == "attn_k") => "q8_0",
            "q4_k_m" | "q4_k_s" | "iq4_nl" | "iq4_xs" | "q3_k_m" | "q3_k_s" | "q2_k"
                if place.eight_experts && projection =>
            {
                "q5_k"
            }
            "q3_k_l" if place.eight_experts && projection => base,
            "q5_k_m" | "q4_k_m" if (values || down) && sensitive => "q6_k",
            "q4_k_s" if (values && layer < 4) || (down && early) => "q5_k",
            "iq4_nl" | "iq4_xs" if (values && place.grouped) || (down && early) => "q5_k",
            "q3_k_l" if values || down || projection => "q5_k",
            "q3_k_m" if (values && layer < 2) || (down && layer < layers / 16) => "q5_k",
            "q3_k_m" if values || down || projection => "q4_k",
            "q2_k" if values && place.grouped => "q4_k",
            "q2_k" if values || down || projection => "q3_k",
            _ => base,
        };
        let with_short_blocks = match wanted {
            "q6_k" => "q8_0",
            "q5_k" => "q5_1",
            "q4_k" => "q5_0",
            "iq4_xs" => "iq4_nl",
            _ => "q4_0",
        };
        let fits = |format: &&str| place.width.is_multiple_of(dtype(format).block());
        let formats = [wanted, with_short_blocks];
        formats.into_iter().find(fits).unwrap_or("f16")
    }
}

/// Whether a layer's tensor stays in `f32`: a router, or one that is small or no matmul's weight.
fn is_delicate(role: &str) -> bool {
    let large = ["key", "value", "receptance", "gate", "output"];
    match role.split_once("_mix_") {
        Some((_, part)) => !large.contains(&part),
        None => ["ffn_gate_inp", "ssm_conv1d", "ssm_norm"].contains(&role),
    }
}

fn dtype(format: &str) -> DType {
    format.parse().expect("the tables name known formats")
}
