//! Whisper's spectrogram: the logarithm of the power in bands of Slaney's mel scale.

use std::f32::consts::TAU;

use realfft::RealFftPlanner;

/// Samples a second.
pub const RATE: usize = 16_000;
/// Samples from one frame to the next.
pub const HOP: usize = 160;
/// Samples in a frame.
const WINDOW: usize = 400;
/// How many powers of ten are kept below the loudest band.
const RANGE: f32 = 8.0;

/// The spectrogram `[frames, bands]` of `samples`, which are cut or padded with silence to fit.
pub fn log_mel(samples: &[f32], frames: usize, bands: usize) -> Vec<f32> {
    let transform = RealFftPlanner::new().plan_fft_forward(WINDOW);
    let (mut frame, mut spectrum) = (transform.make_input_vec(), transform.make_output_vec());
    let hann = |at: usize| 0.5 - 0.5 * (TAU * at as f32 / WINDOW as f32).cos();
    let (window, filters) = (Vec::from_iter((0..WINDOW).map(hann)), filters(bands));
    let last = (frames * HOP).saturating_sub(1);
    let mut powers = Vec::with_capacity(frames * bands);
    for middle in (0..frames).map(|frame| frame * HOP) {
        for (at, value) in frame.iter_mut().enumerate() {
            // Frames that reach past an end see the signal mirrored.
            let index = (middle + at).abs_diff(WINDOW / 2);
            let index = last.saturating_sub(last.abs_diff(index));
            *value = samples.get(index).map_or(0.0, |sample| sample * window[at]);
        }
        (transform.process(&mut frame, &mut spectrum)).expect("the plan made these buffers");
        for filter in &filters {
            let power = |&(bin, weight): &(usize, f32)| spectrum[bin].norm_sqr() * weight;
            powers.push(filter.iter().map(power).sum::<f32>().max(1e-10).log10());
        }
    }
    let floor = powers.iter().copied().fold(f32::MIN, f32::max) - RANGE;
    let scaled = |power: f32| (power.max(floor) + 4.0) / 4.0;
    powers.into_iter().map(scaled).collect()
}

/// For each band, a triangle of unit area: its bins with their weights.
fn filters(bands: usize) -> Vec<Vec<(usize, f32)>> {
    // The scale is linear up to 1 kHz, which is mel 15, and grows 6.4 times in each 27 mels above.
    let top = 15.0 + 27.0 * (RATE as f64 / 2000.0).log(6.4);
    let edge = |index: usize| match top * index as f64 / (bands + 1) as f64 {
        mel if mel < 15.0 => mel / 15.0 * 1000.0,
        mel => 6.4f64.powf((mel - 15.0) / 27.0) * 1000.0,
    };
    let filter = |band: usize| {
        let [low, peak, high] = [band, band + 1, band + 2].map(edge);
        let weight = |bin: usize| {
            let hertz = (bin * RATE) as f64 / WINDOW as f64;
            let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
            (height > 0.0).then(|| (bin, (2.0 * height / (high - low)) as f32))
        };
        (0..=WINDOW / 2).filter_map(weight).collect()
    };
    (0..bands).map(filter).collect()
}
