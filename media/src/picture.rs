//! An image file as normalised pixels.

use std::path::Path;

use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};

use crate::{Error, Fallible, located};

/// The most pixels that an image is scaled to before it is cropped.
const MAX_PIXELS: u64 = 1 << 26;

/// How a model wants its images.
#[derive(Clone, Debug, PartialEq)]
pub struct Framing {
    /// The width and the height.
    pub size: [u32; 2],
    /// If set, the shorter side is scaled to this and the middle is cut out. If not, the whole
    /// image is stretched.
    pub shorter_side: Option<u32>,
    /// Whether scaling is bicubic, not bilinear.
    pub bicubic: bool,
    /// Subtracted from red, green and blue, which run from 0 to 255.
    pub mean: [f32; 3],
    /// What they are then divided by.
    pub deviation: [f32; 3],
}

impl Framing {
    /// The pixels `[height, width, 3]` of a JPEG, PNG, WebP, GIF or BMP file, turned upright.
    pub fn read(&self, path: &Path) -> Result<Vec<f32>, Error> {
        let image = located(path, decode(path).and_then(|image| self.frame(&image)))?;
        let normalise = |(index, &value): (usize, &u8)| {
            (f32::from(value) - self.mean[index % 3]) / self.deviation[index % 3]
        };
        Ok(image.iter().enumerate().map(normalise).collect())
    }

    fn frame(&self, image: &RgbImage) -> Fallible<RgbImage> {
        let sides = <[u32; 2]>::from(image.dimensions()).map(u64::from);
        let shorter = sides[0].min(sides[1]).max(1);
        let [width, height] = [0, 1].map(|axis| {
            let scaled = |side| sides[axis] * u64::from(side) / shorter;
            (self.shorter_side.map_or(0, scaled)).max(self.size[axis].into())
        });
        if width.saturating_mul(height) > MAX_PIXELS {
            return Err("the image is too long for its width".into());
        }
        let filter = [FilterType::Triangle, FilterType::CatmullRom][usize::from(self.bicubic)];
        let scaled = imageops::resize(image, width as u32, height as u32, filter);
        let [left, top] = [
            scaled.width() - self.size[0],
            scaled.height() - self.size[1],
        ];
        Ok(imageops::crop_imm(&scaled, left / 2, top / 2, self.size[0], self.size[1]).to_image())
    }
}

fn decode(path: &Path) -> Fallible<RgbImage> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let mut decoder = reader.into_decoder()?;
    image::Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}
