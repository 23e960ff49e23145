//! Requests to the Hugging Face hub. They obey the variables of its Python client.
//!
//! The hf-hub crate is not used: it fails on mirrors that answer a ranged request without an ETag.

use std::env;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Deserialize;

pub(crate) type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

const BAR: &str = "{msg} {bar:30} {bytes}/{total_bytes}, {eta} left";

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let usual = || env::home_dir().unwrap_or_default().join(".cache");
    let caches = variable("XDG_CACHE_HOME").map_or_else(usual, PathBuf::from);
    variable("HF_HOME").map_or(caches.join("huggingface"), PathBuf::from)
}

/// The cache's folder for a repository.
pub(crate) fn cache(repository: &str) -> PathBuf {
    let root = variable("HF_HUB_CACHE").map_or(home().join("hub"), PathBuf::from);
    root.join(format!("models--{}", repository.replace('/', "--")))
}

/// Asks for `path`, from the byte `start` on.
fn get(path: &str, start: u64) -> Fallible<ureq::Response> {
    let offline = variable("HF_HUB_OFFLINE").unwrap_or_default();
    if ["1", "on", "yes", "true"].contains(&&*offline.to_lowercase()) {
        return Err("HF_HUB_OFFLINE is set".into());
    }
    let agent = ureq::builder()
        .try_proxy_from_env(true)
        .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
        .timeout_connect(Duration::from_secs(10))
        .timeout_read(Duration::from_secs(300));
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!("{}/{path}", endpoint.trim_end_matches('/'));
    let mut request = agent.build().get(&url);
    if start > 0 {
        request = request.set("Range", &format!("bytes={start}-"));
    }
    if let Some(token) = variable("HF_TOKEN").or(fs::read_to_string(home().join("token")).ok()) {
        request = request.set("Authorization", &format!("Bearer {}", token.trim()));
    }
    request.call().map_err(|error| match error {
        ureq::Error::Status(status @ (401 | 403 | 404), _) => {
            let advice = "check the name, and set HF_TOKEN if the model is gated or private";
            format!("the hub answered {status}; {advice}").into()
        }
        // Its message would quote the token.
        _ if error.kind() == ureq::ErrorKind::BadHeader => "a header, or the token, is bad".into(),
        _ => error.to_string().into(),
    })
}

/// The commit that `revision` names, and its files.
pub(crate) fn list(repository: &str, revision: &str) -> Fallible<(String, Vec<String>)> {
    #[derive(Deserialize)]
    struct Listing {
        sha: String,
        siblings: Vec<Sibling>,
    }
    #[derive(Deserialize)]
    struct Sibling {
        rfilename: String,
    }

    let page = get(&format!("api/models/{repository}/revision/{revision}"), 0)?;
    let Listing { sha, siblings } = serde_json::from_str(&page.into_string()?)?;
    // Both become paths, which must stay inside the cache.
    if !sha.chars().all(|digit| digit.is_ascii_hexdigit()) {
        return Err("the hub's answer names no commit".into());
    }
    let plain = |name: &String| !name.contains("..") && Path::new(name).is_relative();
    let names = siblings.into_iter().map(|file| file.rfilename);
    Ok((sha, names.filter(plain).collect()))
}

/// Downloads `source` to `target` unless that exists. An interrupted download goes on where it
/// stopped, and two processes take turns.
pub(crate) fn save(source: &str, target: &Path) -> Fallible<()> {
    if target.exists() {
        return Ok(());
    }
    fs::create_dir_all(target.with_file_name(""))?;
    let partial = target.with_added_extension("incomplete");
    let mut file = File::options().create(true).append(true).open(&partial)?;
    file.lock()?;
    if target.exists() {
        return Ok(());
    }
    // The last byte is fetched again, since a range must not be empty.
    let held = file.seek(SeekFrom::End(0))?.saturating_sub(1);
    let response = get(source, held)?;
    let start = if response.status() == 206 { held } else { 0 };
    file.set_len(start)?;
    let length = response
        .header("Content-Length")
        .and_then(|text| text.parse().ok());
    let name = target.file_name().unwrap_or_default().display().to_string();
    let bar = ProgressBar::new(start.saturating_add(length.unwrap_or(0)))
        .with_style(ProgressStyle::with_template(BAR)?)
        .with_position(start)
        .with_message(name.clone());
    io::copy(&mut bar.wrap_read(response.into_reader()), &mut file)
        .map_err(|error| format!("{name}: {error}; try again to go on from there"))?;
    file.sync_all()?;
    Ok(fs::rename(partial, target)?)
}
