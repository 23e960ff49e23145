//! What an image classifier needs beside its graph: how to frame an image, and its classes' names.

use std::collections::BTreeMap;

use tensorkiln_media::Framing;

use crate::architectures::Body;
use crate::{Config, Error, Model, Result};

/// The input `f32[height, width, 3]`. The output is `logits`, `f32[1, classes]`.
pub const PIXELS: &str = "pixels";

impl Model {
    fn classifier(&self) -> Result<&Config> {
        match (self.body()?, &self.config) {
            (Body::Classifier(_), Some(config)) => Ok(config),
            _ => Err(self.cannot("classify images")),
        }
    }

    /// The names of an image classifier's classes, by number.
    pub fn labels(&self) -> Result<BTreeMap<usize, String>> {
        Ok(self.classifier()?.get("id2label")?.unwrap_or_default())
    }

    /// How an image classifier wants its images, from `preprocessor_config.json`.
    pub fn framing(&self) -> Result<Framing> {
        let config = self.classifier()?.beside("preprocessor_config.json")?;
        let side = |side: u32| match side {
            1..=4096 => Ok(side),
            _ => Err(Error::Unsupported(format!("an image side of {side}"))),
        };
        let size = match config.section("size") {
            Ok(Some(size)) => match size.get("shortest_edge")? {
                Some(side) => [side; 2],
                None => [size.require("width")?, size.require("height")?],
            },
            _ => [config.require("size")?; 2],
        };
        let size = [side(size[0])?, side(size[1])?];
        // ConvNeXt's processor, which ResNet uses, crops only the images of small models.
        let kept: Option<f64> = config.get("crop_pct")?.filter(|_| size[0] < 384);
        let scale: f32 = match config.get("do_rescale")? {
            Some(false) => 1.0,
            _ => config.get("rescale_factor")?.unwrap_or(1.0 / 255.0),
        };
        let statistic = |key: &str, plain: f32| {
            let values: [f32; 3] = match config.get("do_normalize")? {
                Some(false) => [plain; 3],
                _ => config.get(key)?.unwrap_or([0.5; 3]),
            };
            Ok::<_, Error>(values.map(|value| value / scale))
        };
        Ok(Framing {
            size,
            shorter_side: kept.map(|kept| (f64::from(size[0]) / kept) as u32),
            bicubic: match config.get("resample")?.unwrap_or(2) {
                filter @ (2 | 3) => filter == 3,
                other => return Err(Error::Unsupported(format!("the resampling filter {other}"))),
            },
            mean: statistic("image_mean", 0.0)?,
            deviation: statistic("image_std", 1.0)?,
        })
    }
}
