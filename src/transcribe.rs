//! Turns speech into text with Whisper.

use std::path::Path;

use crate::engine::Tokenizer;
use crate::ir::Bucket;
use crate::ir::language::{self, Limits};
use crate::media::{HOP, RATE, Sound, log_mel};
use crate::models::Model;
use crate::models::speech::{ENCODED, Rules};
use crate::{Context, Error, Loader, Options, Result};

/// The samples in a frame of the encoder's output, which is the unit of timestamps.
const FRAME: usize = 2 * HOP;
/// A window is dropped if silence is likelier than this, and its tokens' mean log probability is
/// below the second. These are the thresholds of Whisper's paper.
const SILENCE: (f32, f32) = (0.6, -1.0);

/// A stretch of speech.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct Segment {
    /// Its start, in seconds.
    pub start: f64,
    /// Its end.
    pub end: f64,
    /// What is said, with the space before its first word.
    pub text: String,
}

/// Transcribes audio files of any length, a window of 30 seconds at a time.
pub struct Transcriber {
    encoder: Context,
    decoder: Context,
    tokenizer: Tokenizer,
    rules: Rules,
    /// The language's token, if it is not to be detected, and the task's.
    language: Option<u32>,
    task: Option<u32>,
    positions: usize,
}

impl Transcriber {
    /// Compiles `model` for speech in `language`, such as `en`, or else in the one that it detects.
    /// With `translate`, the text is English.
    pub fn load(
        loader: &Loader,
        model: &Model,
        language: Option<&str>,
        translate: bool,
    ) -> Result<Self> {
        let rules = model.speech_rules()?;
        let lacks = |what: String| Error::Request(format!("this model has no {what}"));
        let language = language.filter(|&code| code != "en" || !rules.languages.is_empty());
        let language = language.map(|code| {
            let token = rules.languages.get(&format!("<|{code}|>")).copied();
            token.ok_or_else(|| lacks(format!("language with the code `{code}`")))
        });
        let task = if translate { "translate" } else { "transcribe" };
        let task = rules.tasks.get(task).copied();
        if translate && task.is_none() {
            return Err(lacks("translation".into()));
        }
        let language = language.transpose()?;
        let text = model.text()?.ok_or_else(|| lacks("tokenizer".into()))?;

        let mut limits = Limits::new(model.context(), 1);
        limits.tokens = 1;
        let (encoder, decoder) = (model.graph(&limits)?, model.speech_decoder(&limits)?);
        let bucket = |frames| Bucket(vec![1, 1, 1, frames]);
        let mut options = Options::default();
        let encoder = loader.load_graph(&encoder, model, &options)?.context()?;
        options.buckets = vec![bucket(1), bucket(decoder.symbols[3].bound)];
        Ok(Transcriber {
            encoder,
            decoder: loader.load_graph(&decoder, model, &options)?.context()?,
            tokenizer: Tokenizer::new(text)?,
            rules,
            language,
            task,
            positions: limits.context,
        })
    }

    /// Hands `each` the segments of the file at `path`, as they are heard.
    pub fn transcribe<E: From<Error>>(
        &mut self,
        path: &Path,
        mut each: impl FnMut(Segment) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut sound = Sound::open(path).map_err(Error::from)?;
        let (mut samples, mut offset, mut language) = (Vec::new(), 0, self.language);
        let window = self.frames() * FRAME;
        loop {
            sound.fill(&mut samples, window).map_err(Error::from)?;
            let length = samples.len().min(window);
            if length < FRAME {
                return Ok(());
            }
            let said = self.listen(&samples[..length], &mut language)?;
            let sample = |token: &u32| Some((self.rules.frame(*token)? * FRAME).min(length));
            let seconds = |sample| (offset + sample) as f64 / RATE as f64;

            // A segment that the window's end cuts off is heard again from its start.
            let mut segments: Vec<&[u32]> = said
                .chunk_by(|a, b| sample(a).and(sample(b)).is_none())
                .collect();
            let mut heard = length;
            if let [.., whole, cut] = segments[..]
                && (cut.len() == 1 || cut.last().and_then(sample).is_none())
            {
                heard = whole.last().and_then(sample).unwrap_or(length).max(FRAME);
                segments.pop();
            }
            for tokens in segments {
                let words = tokens.iter().copied().filter(|&id| id < self.rules.end);
                each(Segment {
                    start: seconds(tokens.first().and_then(sample).unwrap_or(0)),
                    end: seconds(tokens[1..].last().and_then(sample).unwrap_or(length)),
                    text: self.tokenizer.decode(&Vec::from_iter(words)),
                })?;
            }
            samples.drain(..heard);
            offset += heard;
        }
    }

    fn frames(&self) -> usize {
        self.encoder.plan().outputs[0].ty.shape[0].bound
    }

    /// The tokens of one window. The first speech settles `language`.
    fn listen(&mut self, samples: &[f32], language: &mut Option<u32>) -> Result<Vec<u32>> {
        let shape = self.encoder.plan().inputs[0].ty.bounds();
        let mel = log_mel(samples, shape[0], shape[1]);
        self.encoder.input_mut(0).copy_from_slice(&mel);
        self.encoder.run(&[])?;
        input::<f32>(&mut self.decoder, ENCODED).copy_from_slice(self.encoder.output(0));

        self.step(self.rules.start, 0)?;
        let logits = self.decoder.output::<f32>(0);
        let silence = self.rules.silence(logits);
        let likelier = |a: &u32, b: &u32| logits[*a as usize].total_cmp(&logits[*b as usize]);
        let spoken = language.or(self.rules.languages.values().copied().max_by(likelier));
        let mut position = 1;
        for token in [spoken, self.task].into_iter().flatten() {
            self.step(token, position)?;
            position += 1;
        }
        let (mut said, mut confidence) = (Vec::new(), 0.0);
        for position in position..self.positions {
            let (token, log_probability) = self.rules.pick(&said, self.decoder.output(0));
            confidence += log_probability;
            if token == self.rules.end {
                break;
            }
            said.push(token);
            self.step(token, position)?;
        }
        if silence > SILENCE.0 && confidence / (said.len() as f32 + 1.0) < SILENCE.1 {
            return Ok(Vec::new());
        }
        *language = spoken;
        Ok(said)
    }

    /// Runs the decoder on one token. The first of a window brings the encoder's output with it.
    fn step(&mut self, token: u32, position: usize) -> Result<()> {
        let frames = if position == 0 { self.frames() } else { 0 };
        let decoder = &mut self.decoder;
        input(decoder, language::TOKENS)[0] = token;
        input(decoder, language::POSITIONS)[0] = position as u32;
        input(decoder, language::SEQUENCES)[0] = 0u32;
        input(decoder, language::WANTED)[0] = 0u32;
        let pages = input(decoder, language::PAGES).iter_mut();
        pages.zip(0u32..).for_each(|(page, index)| *page = index);
        Ok(decoder.run(&[1, 1, 1, frames])?)
    }
}

fn input<'a, T: bytemuck::Pod>(decoder: &'a mut Context, name: &str) -> &'a mut [T] {
    let mut ports = decoder.plan().inputs.iter();
    let port = ports.position(|port| port.name == name);
    decoder.input_mut(port.expect("the decoder has this input"))
}
