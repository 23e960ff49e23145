//! Rotary position embedding, with every scaling that stretches it to longer contexts.

use std::f64::consts::TAU;

use tensorkiln_ir::{DType, Pairing, Tensor, Type};

use super::{Scope, Step};
use crate::folder::Import;
use crate::{Config, Error, Result, Stored};

/// The tensors that divide the frequencies: Llama 3's, and LongRoPE's two.
pub(crate) const FACTORS: [&str; 3] = [
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
];
pub(crate) const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";

/// The angles of a step's tokens.
#[derive(Clone, Copy)]
pub(crate) struct Rope<'g> {
    pairing: Pairing,
    cos: Tensor<'g>,
    sin: Tensor<'g>,
}

impl<'g> Rope<'g> {
    /// The model's own RoPE, for heads of `size` elements.
    pub fn read(w: &Scope<'_, 'g>, step: &Step<'g>, pairing: Pairing, size: usize) -> Result<Self> {
        let base = w.setting("rope.freq_base")?.unwrap_or(10_000.0);
        let mut frequencies = frequencies(base, w.size_or("rope.dimension_count", size)?)?;
        let original = w.size_or(ORIGINAL_CONTEXT, w.size("context_length")?)?;
        let long_rope = FACTORS[if step.limits.context > original { 2 } else { 1 }];
        if let Some(factors) = w.values(FACTORS[0]).or(w.values(long_rope)) {
            if factors.len() != frequencies.len() {
                let (found, pairs) = (factors.len(), frequencies.len());
                let reason = format!("RoPE has {found} factors for {pairs} pairs");
                return Err(Error::Invalid(reason));
            }
            for (frequency, factor) in frequencies.iter_mut().zip(factors) {
                *frequency /= f64::from(factor);
            }
        }

        let factor = w.setting("rope.scaling.factor")?;
        let factor = factor.or(w.setting("rope.scale_linear")?);
        let factor: f64 = factor.filter(|&factor| factor > 0.0).unwrap_or(1.0);
        let mut magnitude = w.setting("rope.scaling.attn_factor")?.unwrap_or(1.0);
        match w.setting::<String>("rope.scaling.type")?.as_deref() {
            Some("none" | "longrope") => {}
            None | Some("linear") => frequencies.iter_mut().for_each(|value| *value /= factor),
            Some("yarn") => magnitude *= yarn(w, &mut frequencies, base, factor, original)?,
            Some(other) => return Err(unknown(other)),
        }
        Ok(Rope::new(step, pairing, frequencies, magnitude))
    }

    /// RoPE without scaling.
    pub fn plain(step: &Step<'g>, pairing: Pairing, base: f64, size: usize) -> Result<Self> {
        Ok(Rope::new(step, pairing, frequencies(base, size)?, 1.0))
    }

    fn new(step: &Step<'g>, pairing: Pairing, frequencies: Vec<f64>, magnitude: f64) -> Self {
        let ty = Type::new(DType::F32, [frequencies.len()]);
        let frequencies = step.positions.builder().constant(frequencies, ty);
        let angles = step.positions.cast(DType::F32).unsqueeze(1) * frequencies;
        let scaled = |x| if magnitude == 1.0 { x } else { x * magnitude };
        let [cos, sin] = [angles.cos(), angles.sin()].map(scaled);
        Rope { pairing, cos, sin }
    }

    /// Turns the heads of `x`.
    pub fn turn(&self, x: Tensor<'g>) -> Tensor<'g> {
        x.rope(self.pairing, self.cos, self.sin)
    }
}

fn unknown(kind: &str) -> Error {
    Error::Unsupported(format!("the RoPE scaling `{kind}`"))
}

/// The angle per position of each pair of the first `size` elements of a head.
fn frequencies(base: f64, size: usize) -> Result<Vec<f64>> {
    if !(base > 1.0 && size <= 1 << 12) {
        let reason = format!("RoPE cannot turn {size} elements with the base {base}");
        return Err(Error::Invalid(reason));
    }
    let frequency = |pair| base.powf(-2.0 * pair as f64 / size as f64);
    Ok((0..size / 2).map(frequency).collect())
}

/// YaRN's gain for queries and keys.
pub(crate) fn yarn_gain(factor: f64, strength: f64) -> f64 {
    1.0 + 0.1 * strength * factor.max(1.0).ln()
}

/// Slows the pairs that turn few times in the original context, and returns the gain.
fn yarn(
    w: &Scope<'_, '_>,
    frequencies: &mut [f64],
    base: f64,
    factor: f64,
    original: usize,
) -> Result<f64> {
    let setting = |name: &str| w.setting::<f64>(&format!("rope.scaling.yarn_{name}"));
    let pairs = frequencies.len() as f64;
    let pair_with = |turns: f64| pairs * (original as f64 / (turns * TAU)).log(base);
    let mut first = pair_with(setting("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_with(setting("beta_slow")?.unwrap_or(1.0));
    if setting("truncate")? != Some(0.0) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let slowed = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
        *frequency *= 1.0 - slowed + slowed / factor;
    }
    let gain = match setting("log_multiplier")? {
        // DeepSeek puts its gain into the scale of the scores.
        Some(_) if matches!(w.architecture, "deepseek2" | "mistral4") => 1.0,
        damping => yarn_gain(factor, 1.0) / yarn_gain(factor, damping.unwrap_or(0.0)),
    };
    Ok(setting("attn_factor")?.unwrap_or(gain))
}

/// Restates RoPE for heads of `size`, from either spelling of `config.json`. Returns how many
/// elements of a head it turns.
pub(crate) fn import(import: &mut Import, size: usize) -> Result<usize> {
    let config = import.config.clone();
    let new = config.section("rope_parameters")?.unwrap_or_default();
    let mut rope = config.clone();
    rope.overlay(new.section("full_attention")?.unwrap_or(new.clone()));
    let old = config.section("rope_scaling")?.unwrap_or_default();
    rope.overlay(old.clone());
    let sliding = new.section("sliding_attention")?.unwrap_or_default();
    sliding.expect("rope_type", &["default"])?;
    let sliding_base = sliding.get::<f64>("rope_theta")?;
    if let Some(base) = sliding_base.or(config.get("rope_local_base_freq")?) {
        import.set("rope.freq_base_swa", base);
    }

    let turned = (size as f64 * rope.get("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
    let base = rope.get("rope_theta")?.unwrap_or(10_000.0);
    import.set("rope.dimension_count", turned);
    import.set("rope.freq_base", base);
    let context: usize = config.require("max_position_embeddings")?;
    let original = "original_max_position_embeddings";
    let original = config.get(original)?.or(rope.get(original)?);
    let original: usize = original.unwrap_or(context);
    let factor = rope.get("factor")?;
    let factor = factor.unwrap_or(context as f64 / original as f64);
    let gain: Option<f64> = rope.get("attention_factor")?;
    if let Some(beta) = rope.get::<f64>("llama_4_scaling_beta")? {
        import.set("attention.temperature_scale", beta);
        import.set("attention.temperature_length", original);
    }

    let mut add = |name: &str, values: Vec<f32>| {
        (import.gguf.tensors.0).insert(name.into(), Stored::vector(values));
    };
    let kind = |config: &Config| Ok::<_, Error>(config.get("rope_type")?.or(config.get("type")?));
    let kind: Option<String> = kind(&old)?.or(kind(&rope)?);
    match kind.as_deref().unwrap_or("default") {
        "default" => {}
        "llama3" => add(
            FACTORS[0],
            llama3(&rope, frequencies(base, turned)?, original)?,
        ),
        "linear" => {
            import.set("rope.scaling.type", "linear".to_owned());
            import.set("rope.scaling.factor", factor);
        }
        // Early Phi-3 models called LongRoPE `su` or `yarn`.
        "longrope" | "su" | "yarn" if rope.get::<Vec<f32>>("long_factor")?.is_some() => {
            add(FACTORS[1], rope.require("short_factor")?);
            add(FACTORS[2], rope.require("long_factor")?);
            let usual = (1.0 + factor.max(1.0).log(original as f64)).sqrt();
            import.set("rope.scaling.type", "longrope".to_owned());
            import.set("rope.scaling.attn_factor", gain.unwrap_or(usual));
            import.set(ORIGINAL_CONTEXT, original);
        }
        "yarn" => {
            let usual = yarn_gain(factor, 1.0);
            let strength = |key| Ok::<_, Error>(rope.get(key)?.filter(|&value: &f64| value != 0.0));
            let strengths = strength("mscale")?.zip(strength("mscale_all_dim")?);
            let ratio = strengths.map(|(own, all)| yarn_gain(factor, own) / yarn_gain(factor, all));
            let gain = gain.or(ratio).unwrap_or(usual);
            import.set("rope.scaling.type", "yarn".to_owned());
            import.set("rope.scaling.factor", factor);
            import.set("rope.scaling.attn_factor", gain / usual);
            import.set(ORIGINAL_CONTEXT, original);
            for name in ["beta_fast", "beta_slow"] {
                if let Some(turns) = strength(name)? {
                    import.set(&format!("rope.scaling.yarn_{name}"), turns);
                }
            }
            let truncate: bool = rope.get("truncate")?.unwrap_or(true);
            import.set("rope.scaling.yarn_truncate", truncate);
        }
        other => return Err(unknown(other)),
    }
    Ok(turned)
}

/// What Llama 3 divides each frequency by: its factor for slow pairs, 1 for fast ones.
fn llama3(rope: &Config, frequencies: Vec<f64>, original: usize) -> Result<Vec<f32>> {
    let factor: f64 = rope.require("factor")?;
    let slow: f64 = rope.require("low_freq_factor")?;
    let fast: f64 = rope.require("high_freq_factor")?;
    let divisor = |frequency| {
        let turns: f64 = original as f64 * frequency / TAU;
        let kept = ((turns - slow) / (fast - slow)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    };
    Ok(frequencies.into_iter().map(divisor).collect())
}
