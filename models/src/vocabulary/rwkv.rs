//! RWKV's World vocabulary: strings of bytes, spelled with Python's escapes, of which the longest
//! that matches is taken.

use tensorkiln_ir::language::{LETTERS, byte_of};

use super::{CONTROL, NORMAL};
use crate::gguf::Metadata;

/// The file that holds it in a folder.
pub(crate) const FILE: &str = "rwkv_vocab_v20230424.txt";

/// The chat format that GGUF files name `rwkv-world`.
pub(super) const TEMPLATE: &str = "{% for message in messages %}\
    {{ message.role | capitalize }}: {{ message.content | trim }}{{ '\\n\\n' }}\
    {% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}";

/// The bytes that the inside of a Python literal stands for. In `text`, an escape is a character.
fn unescape(spelled: &str, text: bool) -> Option<Vec<u8>> {
    let (mut bytes, mut rest) = (Vec::new(), spelled);
    while let Some((plain, escape)) = rest.split_once('\\') {
        bytes.extend(plain.bytes());
        let (kind, after) = escape.split_at_checked(1)?;
        let digits;
        (digits, rest) = after.split_at_checked(match kind {
            "x" => 2,
            "u" => 4,
            "U" => 8,
            _ => 0,
        })?;
        let code = match kind {
            "x" | "u" | "U" => u32::from_str_radix(digits, 16).ok()?,
            "t" => 9,
            "n" => 10,
            "r" => 13,
            _ => kind.as_bytes()[0].into(),
        };
        match text {
            true => bytes.extend(char::from_u32(code)?.to_string().bytes()),
            false => bytes.push(code.try_into().ok()?),
        }
    }
    bytes.extend(rest.bytes());
    Some(bytes)
}

/// A token as byte-level vocabularies spell it, from GGUF's spelling.
pub(super) fn from_escaped(token: &str) -> Option<String> {
    let bytes = unescape(token, false)?;
    Some(
        bytes
            .iter()
            .map(|&byte| LETTERS[usize::from(byte)])
            .collect(),
    )
}

/// The reverse of [`from_escaped`].
pub(super) fn to_escaped(token: &str) -> String {
    Vec::from_iter(token.chars().map(byte_of))
        .escape_ascii()
        .to_string()
}

/// [`FILE`] in GGUF's terms, or the number of its first line that is not `ID LITERAL LENGTH`.
pub(super) fn metadata(file: &str) -> Result<Metadata, usize> {
    let token = |(id, line): (usize, &str)| {
        let (literal, length) = line.strip_prefix(&format!("{id} "))?.rsplit_once(' ')?;
        let quoted = literal.strip_prefix('b').unwrap_or(literal);
        let bytes = unescape(
            quoted.get(1..quoted.len().checked_sub(1)?)?,
            quoted == literal,
        )?;
        (length.parse() == Ok(bytes.len())).then(|| bytes.escape_ascii().to_string())
    };
    let mut tokens = vec!["<s>".to_owned()];
    for line in (1..).zip(file.lines()) {
        tokens.push(token(line).ok_or(line.0)?);
    }
    let mut types = vec![NORMAL; tokens.len()];
    types[0] = CONTROL;
    let mut metadata = Metadata::default();
    // A blank line ends a turn.
    if let Some(blank) = tokens.iter().position(|token| token == "\\n\\n") {
        metadata.set("tokenizer.ggml.eot_token_id", blank);
    }
    metadata.set("tokenizer.ggml.model", "rwkv".to_owned());
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.bos_token_id", 0u32);
    metadata.set("tokenizer.ggml.eos_token_id", 0u32);
    metadata.set("tokenizer.chat_template", TEMPLATE.to_owned());
    Ok(metadata)
}
