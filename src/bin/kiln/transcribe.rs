//! `kiln transcribe`: speech to text.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use tensorkiln::Transcriber;
use tensorkiln::media::Sound;

use crate::arguments::DeviceArgs;
use crate::input;

/// Write down the speech in an audio file, a segment on each line
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  kiln transcribe openai/whisper-tiny talk.mp3
  kiln transcribe openai/whisper-small interview.m4a --language de --translate --json")]
pub struct Args {
    /// A Whisper model: a folder of safetensors or a Hugging Face name
    model: String,
    /// A WAV, FLAC, MP3, Ogg Vorbis or M4A file of any length
    audio: PathBuf,
    /// The spoken language's code, such as en [default: detected]
    #[arg(long, value_name = "CODE")]
    language: Option<String>,
    /// Write English, whatever is spoken
    #[arg(long)]
    translate: bool,
    /// Make each line a JSON object with `start`, `end` (in seconds) and `text`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: Args) -> Result<()> {
    // A wrong file is refused before anything is downloaded or compiled.
    Sound::open(&args.audio)?;
    let (source, loader) = (args.device.open(&args.model)?, args.device.loader()?);
    let (model, language) = (input::model(&source)?, args.language.as_deref());
    let mut transcriber = Transcriber::load(&loader, model, language, args.translate)?;
    transcriber.transcribe(&args.audio, |segment| {
        let line = match args.json {
            true => serde_json::to_string(&segment)?,
            false => segment.text.trim().into(),
        };
        Ok(writeln!(std::io::stdout(), "{line}")?)
    })
}
