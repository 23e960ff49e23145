//! Generating text.

use std::ffi::{c_char, c_void};

use tensorkiln_engine::{Chat, Engine, Error, Request, Tokenizer};

use crate::model::KilnModel;
use crate::status::{KilnStatus, Result, array, c_string, guard, invalid, required, string};

/// One turn of a chat.
#[repr(C)]
pub struct KilnMessage {
    /// "system", "user" or "assistant". If the only message has a null role, its text is continued
    /// with no chat template.
    pub role: *const c_char,
    /// What was said.
    pub text: *const c_char,
}

/// Gets each piece of a reply, as whole UTF-8 characters. It returns false to end the reply.
pub type KilnListener =
    Option<unsafe extern "C" fn(text: *const c_char, user: *mut c_void) -> bool>;

fn engine(model: &KilnModel) -> Result<&Engine> {
    let text = match model.engine.get() {
        None => (model.text)()?,
        Some(_) => None,
    };
    let started = model.engine.get_or_init(|| {
        let text = text.ok_or(Error::Model("this model has no tokenizer".into()))?;
        Engine::new(
            model.executable.context()?,
            Tokenizer::new(text)?,
            model.context,
        )
    });
    Ok(started.as_ref().map_err(Error::clone)?)
}

unsafe fn request(messages: &[KilnMessage], tokenizer: &Tokenizer) -> Result<Request> {
    let mut chat = Chat::default();
    for message in messages {
        // SAFETY: the header's rule for pointers.
        let (role, text) = unsafe { (string(message.role, "role"), string(message.text, "text")?) };
        if message.role.is_null() && messages.len() == 1 {
            return Ok(Request::text(text, tokenizer)?);
        }
        chat.push(role?, text);
    }
    Ok(chat.request(tokenizer)?)
}

/// Generates the reply to `count` messages, and calls `listener` on this thread as it grows.
///
/// At a `max_tokens` of 0 the model or the context ends the reply. A `temperature` of 0 takes the
/// most likely tokens, and a negative one the model's advice. Equal seeds give equal text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_generate(
    model: *const KilnModel,
    messages: *const KilnMessage,
    count: usize,
    max_tokens: usize,
    temperature: f32,
    seed: u64,
    listener: KilnListener,
    user: *mut c_void,
) -> KilnStatus {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let (model, messages) = unsafe { (model.as_ref(), array(messages, count, "messages")?) };
        let listener = required(listener, "listener")?;
        if messages.is_empty() {
            return Err(invalid("there is no message"));
        }
        let engine = engine(required(model, "model")?)?;
        // SAFETY: as above.
        let mut request = unsafe { request(messages, engine.tokenizer()) }?;
        request.seed = Some(seed);
        if max_tokens > 0 {
            request.max_tokens = max_tokens;
        }
        if temperature >= 0.0 || temperature.is_nan() {
            request.sampling.temperature = temperature;
        }
        for chunk in engine.submit(request)? {
            let text = c_string(&chunk?.text);
            // SAFETY: the listener is the caller's, and the text outlives the call.
            if !text.is_empty() && !unsafe { listener(text.as_ptr(), user) } {
                break;
            }
        }
        Ok(())
    })
}
