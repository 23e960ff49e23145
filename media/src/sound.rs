//! An audio file as a stream of samples, in one channel at Whisper's rate.

use std::fs::File;
use std::path::{Path, PathBuf};

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error as Fault;
use symphonia::core::formats::{FormatReader, TrackType, probe::Hint};
use symphonia::core::io::MediaSourceStream;

use crate::{Error, Fallible, RATE, located};

/// A WAV, FLAC, MP3, Ogg Vorbis or M4A file that is being decoded. Its length costs no memory.
pub struct Sound {
    path: PathBuf,
    format: Box<dyn FormatReader>,
    decoder: Box<dyn AudioDecoder>,
    track: u32,
    rate: usize,
    resampler: Option<Fft<f32>>,
    /// Samples at the file's rate that are not yet resampled.
    decoded: Vec<f32>,
    /// How many samples the file has given so far, and how many the resampler has.
    counts: [usize; 2],
    ended: bool,
}

impl Sound {
    /// Reads the file's header.
    pub fn open(path: &Path) -> Result<Self, Error> {
        located(path, Sound::probe(path))
    }

    fn probe(path: &Path) -> Fallible<Self> {
        let stream = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
        let format = symphonia::default::get_probe()
            .probe(&Hint::new(), stream, Default::default(), Default::default())
            .map_err(|error| format!("not a WAV, FLAC, MP3, Ogg or M4A file ({error})"))?;
        let silent = "the file has no audio";
        let track = format.default_track(TrackType::Audio).ok_or(silent)?;
        let codec = track.codec_params.as_ref().and_then(|codec| codec.audio());
        let codec = codec.ok_or(silent)?;
        let rate = codec
            .sample_rate
            .filter(|rate| (1000..=768_000).contains(rate));
        let rate = rate.ok_or("the sample rate is not between 1 and 768 kHz")? as usize;
        let codecs = symphonia::default::get_codecs();
        let resampler = (rate != RATE).then(|| Fft::new(rate, RATE, 4096, 1, FixedSync::Input));
        Ok(Sound {
            path: path.into(),
            decoder: codecs.make_audio_decoder(codec, &Default::default())?,
            track: track.id,
            format,
            rate,
            resampler: resampler.transpose()?,
            decoded: Vec::new(),
            counts: [0; 2],
            ended: false,
        })
    }

    /// Appends to `samples` until it has at least `count`, or the file ends.
    pub fn fill(&mut self, samples: &mut Vec<f32>, count: usize) -> Result<(), Error> {
        while samples.len() < count && !self.ended {
            let step = self.decode().and_then(|()| self.resample(samples));
            located(&self.path, step)?;
        }
        Ok(())
    }

    /// Decodes one packet, and mixes its channels.
    fn decode(&mut self) -> Fallible<()> {
        let packet = match self.format.next_packet() {
            Ok(Some(packet)) => packet,
            Ok(None) => {
                self.ended = true;
                return Ok(());
            }
            Err(Fault::IoError(error)) => return Err(format!("it is cut short ({error})").into()),
            Err(error) => return Err(error.into()),
        };
        if packet.track_id == self.track {
            let audio = self.decoder.decode(&packet)?;
            let channels = audio.spec().channels().count().max(1);
            let mut frames = vec![0f32; audio.samples_interleaved()];
            audio.copy_to_slice_interleaved(&mut frames);
            let mix = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
            self.decoded.extend(frames.chunks(channels).map(mix));
            self.counts[0] += frames.len() / channels;
        }
        Ok(())
    }

    fn resample(&mut self, samples: &mut Vec<f32>) -> Fallible<()> {
        let Some(resampler) = &mut self.resampler else {
            samples.append(&mut self.decoded);
            return Ok(());
        };
        // The filter's output lags, so its start is dropped, and silence pushes out its end.
        let start = resampler.output_delay();
        let end = start + self.counts[0] * RATE / self.rate;
        loop {
            let needed = resampler.input_frames_next();
            if self.ended && self.counts[1] < end {
                self.decoded.resize(self.decoded.len().max(needed), 0.0);
            } else if self.decoded.len() < needed {
                return Ok(());
            }
            let input = InterleavedSlice::new(&self.decoded, 1, needed)?;
            let output = resampler.process(&input, None)?.take_data();
            let wanted = (self.counts[1]..end).zip(&output);
            samples.extend(
                wanted
                    .filter(|(at, _)| *at >= start)
                    .map(|(_, value)| value),
            );
            self.counts[1] += output.len();
            self.decoded.drain(..needed);
        }
    }
}
