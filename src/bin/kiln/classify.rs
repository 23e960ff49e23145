//! `kiln classify`: what an image shows.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use tensorkiln::ir::language::Limits;

use crate::arguments::{DeviceArgs, count};
use crate::input;

/// Print the most likely classes of images
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kiln classify google/vit-base-patch16-224 cat.jpg
  kiln classify microsoft/resnet-50 photos/*.png --top 1 --json")]
pub struct Args {
    /// A ViT or a ResNet: a folder of safetensors or a Hugging Face name
    model: String,
    /// JPEG, PNG, WebP, GIF or BMP files
    #[arg(required = true)]
    images: Vec<PathBuf>,
    /// How many classes to print
    #[arg(long, value_name = "N", default_value = "5", value_parser = count(1 << 24))]
    top: usize,
    /// Print a line of JSON for each image: `file`, and `classes` with `id`, `label`, `probability`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    let source = args.device.open(&args.model)?;
    let model = input::model(&source)?;
    let (framing, labels) = (model.framing()?, model.labels()?);
    let mut context = args.device.load(&source, &Limits::new(1, 1))?.context()?;
    let mut out = std::io::stdout().lock();
    for image in &args.images {
        context.input_mut(0).copy_from_slice(&framing.read(image)?);
        context.run(&[])?;
        let mut ranked = Vec::from_iter(context.output::<f32>(0).iter().copied().enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let weight = |logit: f32| f64::from(logit - ranked[0].1).exp();
        let total: f64 = ranked.iter().map(|class| weight(class.1)).sum();
        let classes = ranked.iter().take(args.top).map(|&(id, logit)| {
            let label = labels.get(&id).cloned().unwrap_or(id.to_string());
            (id, label, weight(logit) / total)
        });
        let file = image.display().to_string();
        if args.json {
            let class = |(id, label, p)| json!({"id": id, "label": label, "probability": p});
            let classes = Vec::from_iter(classes.map(class));
            writeln!(out, "{}", json!({"file": file, "classes": classes}))?;
            continue;
        }
        if args.images.len() > 1 {
            writeln!(out, "{file}")?;
        }
        for (_, label, probability) in classes {
            writeln!(out, "{:6.2}%  {label}", 100.0 * probability)?;
        }
    }
    Ok(())
}
