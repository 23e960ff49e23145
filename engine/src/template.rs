//! Renders Jinja as transformers does.

use std::io;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::{Error, Result};

pub(crate) fn render(template: &str, variables: &impl Serialize) -> Result<String> {
    let describe = |error: minijinja::Error| Error::Template(error.to_string());
    let mut syntax = SyntaxConfig::builder();
    let mut environment = Environment::new();
    environment.set_syntax(
        syntax
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()
            .map_err(describe)?,
    );
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_test("iterable", |value: &Value| {
        !value.is_none() && value.try_iter().is_ok()
    });
    environment.add_function("raise_exception", |reason: String| {
        Err::<(), _>(failure(reason))
    });
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now()).map_err(failure)
    });
    // Jinja reads any line end as a newline. `generation` blocks only mark text for training.
    let mut template = template.replace("\r\n", "\n");
    for (tag, with) in [("generation", "if true"), ("endgeneration", "endif")] {
        for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
            let [tag, with] = [tag, with].map(|word| format!("{open} {word} {close}"));
            template = template.replace(&tag, &with);
        }
    }
    environment
        .render_named_str("template", &template, Serde(variables))
        .map_err(describe)
}

/// Python's `json.dumps`, where Jinja's own filter would sort keys and escape HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    let mut value = serde_json::to_value(value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let mut bytes = Vec::new();
    let separators: Option<Vec<String>> = options.get("separators")?;
    let written = if let Some(indent) = options.get::<Option<u8>>("indent")? {
        let indent = vec![b' '; indent.into()];
        let formatter = PrettyFormatter::with_indent(&indent);
        value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))
    } else {
        let formatter = match separators.as_deref() {
            Some([item, key]) => Separators { item, key },
            _ => Separators {
                item: ", ",
                key: ": ",
            },
        };
        value.serialize(&mut Serializer::with_formatter(&mut bytes, formatter))
    };
    written.map_err(failure)?;
    let text = String::from_utf8(bytes).map_err(failure)?;
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(text);
    }
    let escape = |unit: u16| match unit {
        0..0x80 => char::from(unit as u8).into(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(text.encode_utf16().map(escape).collect())
}

struct Separators<'a> {
    item: &'a str,
    key: &'a str,
}

impl Formatter for Separators<'_> {
    fn begin_array_value<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        out.write_all(if first { b"" } else { self.item.as_bytes() })
    }

    fn begin_object_key<W: io::Write + ?Sized>(
        &mut self,
        out: &mut W,
        first: bool,
    ) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: io::Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.key.as_bytes())
    }
}

fn failure(reason: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, reason.to_string())
}
