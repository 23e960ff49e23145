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
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};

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
fn get(path: &str, start: u64) -> Fallible<ureq::http::Response<ureq::Body>> {
    let offline = variable("HF_HUB_OFFLINE").unwrap_or_default();
    if ["1", "on", "yes", "true"].contains(&&*offline.to_lowercase()) {
        return Err("HF_HUB_OFFLINE is set".into());
    }
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
    let config = ureq::Agent::config_builder()
        .tls_config(tls.build())
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .timeout_connect(Some(Duration::from_secs(10)))
        .timeout_per_read(Some(Duration::from_secs(300)));
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let url = format!("{}/{path}", endpoint.trim_end_matches('/'));
    let mut request = config.build().new_agent().get(&url);
    if start > 0 {
        request = request.header("Range", format!("bytes={start}-"));
    }
    if let Some(token) = variable("HF_TOKEN").or(fs::read_to_string(home().join("token")).ok()) {
        request = request.header("Authorization", format!("Bearer {}", token.trim()));
    }
    request.call().map_err(|error| match error {
        ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
            let advice = "check the name, and set HF_TOKEN if the model is gated or private";
            format!("the hub answered {status}; {advice}").into()
        }
        ureq::Error::Http(_) => format!("the address, or the token, is bad: {error}").into(),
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
    let Listing { sha, siblings } = serde_json::from_slice(&page.into_body().read_to_vec()?)?;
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
    let body = response.into_body();
    let length = body.content_length();
    let name = target.file_name().unwrap_or_default().display().to_string();
    let bar = ProgressBar::new(start.saturating_add(length.unwrap_or(0)))
        .with_style(ProgressStyle::with_template(BAR)?)
        .with_position(start)
        .with_message(name.clone());
    io::copy(&mut bar.wrap_read(body.into_reader()), &mut file)
        .map_err(|error| format!("{name}: {error}; try again to go on from there"))?;
    file.sync_all()?;
    Ok(fs::rename(partial, target)?)
}
