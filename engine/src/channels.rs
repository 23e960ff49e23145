//! gpt-oss replies in several messages, each with a header that names its channel. They are shown
//! as other models write: no headers, and the reasoning between `<think>` tags.

use crate::Tokenizer;

/// How far a reply has got through its messages.
#[derive(Default)]
pub(crate) struct Channels {
    /// The text of the header that is being written.
    header: Option<Vec<u8>>,
    thinking: bool,
}

impl Channels {
    /// Whether a model writes such messages.
    pub fn are_used_by(tokenizer: &Tokenizer) -> bool {
        ["<|channel|>", "<|message|>"]
            .iter()
            .all(|token| tokenizer.id(token).is_some())
    }

    /// What is shown for the next token, given its `bytes` and whether it is a control token.
    pub fn show(&mut self, bytes: Vec<u8>, control: bool) -> Vec<u8> {
        match (control, &bytes[..], &mut self.header) {
            (false, _, None) => return bytes,
            (false, _, Some(header)) => header.extend(bytes),
            (true, b"<|start|>" | b"<|channel|>", header) => *header = Some(Vec::new()),
            (true, b"<|message|>", header) => {
                let thinking = header
                    .take()
                    .is_some_and(|text| text.starts_with(b"analysis"));
                match (std::mem::replace(&mut self.thinking, thinking), thinking) {
                    (false, true) => return b"<think>\n".into(),
                    (true, false) => return b"\n</think>\n\n".into(),
                    _ => {}
                }
            }
            (true, ..) => {}
        }
        Vec::new()
    }
}

#[test]
fn headers_are_hidden_and_reasoning_is_tagged() {
    let reply = "<|channel|> analy sis <|message|> Add . <|end|> <|start|> assistant <|channel|> \
        final <|message|> 4 analysis";
    let mut channels = Channels::default();
    let show = |token: &str| channels.show(token.into(), token.starts_with("<|"));
    let shown: Vec<u8> = reply.split(' ').flat_map(show).collect();
    assert_eq!(shown, b"<think>\nAdd.\n</think>\n\n4analysis");
}
