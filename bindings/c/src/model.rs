//! Loading a model, and what it takes and gives.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

use tensorkiln_engine::{self as engine, Engine};
use tensorkiln_ir::language::TextConfig;
use tensorkiln_ir::{Port, Symbol};
use tensorkiln_runtime::{Choice, Executable, Options};

use crate::status::{KilnStatus, Result, c_string, guard, invalid, required, string};

/// A compiled graph or language model, with its weights on their devices.
pub struct KilnModel {
    pub(crate) executable: Executable,
    /// Reads the tokenizer, which only generating needs.
    pub(crate) text: Text,
    pub(crate) context: usize,
    pub(crate) engine: OnceLock<engine::Result<Engine>>,
    inputs: Vec<Described>,
    outputs: Vec<Described>,
}

type Text = Box<dyn Fn() -> Result<Option<TextConfig>> + Send + Sync>;

/// An input or an output. Its pointers are valid as long as its model is.
#[repr(C)]
pub struct KilnPort {
    /// Its name in the graph.
    pub name: *const c_char,
    /// "f32", "i32", "f16" or "bf16".
    pub dtype: *const c_char,
    /// How many axes it has.
    pub rank: usize,
    /// The largest length of each axis. Elements are in row-major order.
    pub shape: *const usize,
    /// The position in a run's lengths that gives the length of the first axis, or -1 if it is fixed.
    pub symbol: i32,
}

/// What a [`KilnPort`] points to.
struct Described {
    name: CString,
    dtype: CString,
    shape: Vec<usize>,
    symbol: i32,
}

fn describe(port: &Port) -> Described {
    let symbol = port.ty.shape.first().and_then(|dim| dim.symbol);
    Described {
        name: c_string(&port.name),
        dtype: c_string(&port.ty.dtype.to_string()),
        shape: port.ty.bounds(),
        symbol: symbol.map_or(-1, |symbol| symbol as i32),
    }
}

#[cfg(feature = "compiler")]
fn load(
    name: &str,
    device: Choice,
    runtime: Options,
    context: Option<usize>,
) -> Result<(Executable, Text, usize)> {
    use tensorkiln::{Cache, Loader, Source};
    let source = Source::open(name)?;
    let context = source.context_for(context)?;
    let loader = Loader {
        device,
        runtime,
        cache: Cache::from_environment()?,
        ..Loader::default()
    };
    let limits = tensorkiln_ir::language::Limits::new(context, 1);
    let executable = loader.load(&source, &limits, &Default::default())?;
    Ok((executable, Box::new(move || Ok(source.text()?)), context))
}

#[cfg(not(feature = "compiler"))]
fn load(
    name: &str,
    device: Choice,
    runtime: Options,
    context: Option<usize>,
) -> Result<(Executable, Text, usize)> {
    use crate::status::Failure;
    let named = |Failure(status, reason)| Failure(status, format!("{name}: {reason}"));
    let artifact = tensorkiln_runtime::Artifact::open(name).map_err(|error| named(error.into()))?;
    let executable = artifact
        .load_on(&device, &runtime)
        .map_err(|error| named(error.into()))?;
    let text = Box::new(move || Ok(artifact.text()?));
    Ok((executable, text, context.unwrap_or(usize::MAX)))
}

/// Loads a .kiln file. A library with the compiler also takes a GGUF file, a folder of safetensors,
/// a Hugging Face name or a graph as text.
///
/// `device` is "auto", "cpu", "vulkan" or "vulkan:N"; null means "auto". `threads`, and the
/// `context` of a language model, have their defaults at 0. After a failure `*model` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_load(
    path: *const c_char,
    device: *const c_char,
    threads: usize,
    context: usize,
    model: *mut *mut KilnModel,
) -> KilnStatus {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let (model, path, device) = unsafe {
            let model = required(model.cast::<MaybeUninit<_>>().as_mut(), "model")?;
            let device = (!device.is_null()).then(|| string(device, "device"));
            (
                model.write(std::ptr::null_mut()),
                string(path, "path")?,
                device,
            )
        };
        let device = device.unwrap_or(Ok("auto"))?.parse().map_err(invalid)?;
        let options = Options {
            threads: (threads > 0).then_some(threads),
            ..Options::default()
        };
        let (executable, text, context) =
            load(path, device, options, (context > 0).then_some(context))?;
        let plan = executable.plan();
        *model = Box::into_raw(Box::new(KilnModel {
            inputs: plan.inputs.iter().map(describe).collect(),
            outputs: plan.outputs.iter().map(describe).collect(),
            engine: OnceLock::new(),
            executable,
            text,
            context,
        }));
        Ok(())
    })
}

/// Frees a model, or does nothing for null. Its contexts stay usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_free(model: *mut KilnModel) {
    guard(|| {
        // SAFETY: it came from `kiln_model_load`, and is not used again.
        drop((!model.is_null()).then(|| unsafe { Box::from_raw(model) }));
        Ok(())
    });
}

/// Describes the input at `index`, or returns false if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_input(
    model: *const KilnModel,
    index: usize,
    port: *mut KilnPort,
) -> bool {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give(
            model.as_ref().and_then(|model| model.inputs.get(index)),
            port,
        )
    }
}

/// Describes the output at `index`, or returns false if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_output(
    model: *const KilnModel,
    index: usize,
    port: *mut KilnPort,
) -> bool {
    // SAFETY: the header's rule for pointers.
    unsafe {
        give(
            model.as_ref().and_then(|model| model.outputs.get(index)),
            port,
        )
    }
}

/// The largest value of the length at `index` in a run's lengths, or 0 if a run has no such length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_model_bound(model: *const KilnModel, index: usize) -> usize {
    // SAFETY: the header's rule for pointers.
    let symbols = unsafe { model.as_ref() }.map(|model| &model.executable.plan().symbols);
    let symbol: Option<&Symbol> = symbols.and_then(|symbols| symbols.get(index));
    symbol.map_or(0, |symbol| symbol.bound)
}

unsafe fn give(described: Option<&Described>, port: *mut KilnPort) -> bool {
    let Some(described) = described.filter(|_| !port.is_null()) else {
        return false;
    };
    let filled = KilnPort {
        name: described.name.as_ptr(),
        dtype: described.dtype.as_ptr(),
        rank: described.shape.len(),
        shape: described.shape.as_ptr(),
        symbol: described.symbol,
    };
    // SAFETY: a pointer that is not null is valid.
    unsafe { port.write(filled) };
    true
}
