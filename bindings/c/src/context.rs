//! Running a graph.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use tensorkiln_runtime::Context;

use crate::model::KilnModel;
use crate::status::{KilnStatus, array, guard, required, string};

/// The inputs, outputs and states of one user of a model.
pub struct KilnContext(Context);

/// Makes a context, with all states zero. After a failure `*context` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_context_new(
    model: *const KilnModel,
    context: *mut *mut KilnContext,
) -> KilnStatus {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let (model, context) =
            unsafe { (model.as_ref(), context.cast::<MaybeUninit<_>>().as_mut()) };
        let context = required(context, "context")?.write(std::ptr::null_mut());
        let made = required(model, "model")?.executable.context()?;
        *context = Box::into_raw(Box::new(KilnContext(made)));
        Ok(())
    })
}

/// Frees a context, or does nothing for null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_context_free(context: *mut KilnContext) {
    guard(|| {
        // SAFETY: it came from `kiln_context_new`, and is not used again.
        drop((!context.is_null()).then(|| unsafe { Box::from_raw(context) }));
        Ok(())
    });
}

/// Gives the buffer of an input, to be filled before a run, and its size unless `bytes` is null.
/// The buffer is valid as long as the context is, and runs leave it unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_context_input(
    context: *mut KilnContext,
    name: *const c_char,
    data: *mut *mut c_void,
    bytes: *mut usize,
) -> KilnStatus {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let (context, name) = unsafe { (context.as_mut(), string(name, "name")?) };
        let KilnContext(context) = required(context, "context")?;
        let buffer = context.input_mut::<u8>(context.executable().input(name)?);
        // SAFETY: as above.
        unsafe { give(buffer.as_mut_ptr().cast(), buffer.len(), data, bytes) }
    })
}

/// Gives the buffer of an output, and unless `bytes` is null how much of it the last run filled.
/// The buffer is valid as long as the context is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_context_output(
    context: *const KilnContext,
    name: *const c_char,
    data: *mut *const c_void,
    bytes: *mut usize,
) -> KilnStatus {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let (context, name) = unsafe { (context.as_ref(), string(name, "name")?) };
        let KilnContext(context) = required(context, "context")?;
        let buffer = context.output::<u8>(context.executable().output(name)?);
        // SAFETY: as above.
        unsafe { give(buffer.as_ptr().cast(), buffer.len(), data, bytes) }
    })
}

unsafe fn give<P>(
    buffer: P,
    length: usize,
    data: *mut P,
    bytes: *mut usize,
) -> crate::status::Result {
    // SAFETY: a pointer that is not null is valid.
    let (data, bytes) = unsafe {
        (
            data.cast::<MaybeUninit<P>>().as_mut(),
            bytes.cast::<MaybeUninit<usize>>().as_mut(),
        )
    };
    required(data, "data")?.write(buffer);
    if let Some(bytes) = bytes {
        bytes.write(length);
    }
    Ok(())
}

/// Runs the graph, with a length for each of its `count` symbols. After the first run in a bucket
/// it allocates nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn kiln_context_run(
    context: *mut KilnContext,
    lengths: *const usize,
    count: usize,
) -> KilnStatus {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let (context, lengths) = unsafe { (context.as_mut(), array(lengths, count, "lengths")?) };
        Ok(required(context, "context")?.0.run(lengths)?)
    })
}
