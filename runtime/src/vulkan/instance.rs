//! The process's one Vulkan instance.

use std::ffi::{CStr, c_void};
use std::sync::{Mutex, OnceLock, PoisonError};

use ash::{ext, khr, vk};

use crate::Error;

pub(super) struct Instance {
    pub(super) entry: ash::Entry,
    pub(super) raw: ash::Instance,
}

/// What the validation layers have said and nobody has reported yet.
static MESSAGES: Mutex<Vec<String>> = Mutex::new(Vec::new());

impl Instance {
    /// It is never destroyed, since drivers do not all survive being unloaded.
    pub(super) fn get() -> Result<&'static Instance, Error> {
        static INSTANCE: OnceLock<Result<Instance, Error>> = OnceLock::new();
        INSTANCE
            .get_or_init(Instance::create)
            .as_ref()
            .map_err(Clone::clone)
    }

    fn create() -> Result<Instance, Error> {
        // SAFETY: this loads the system's Vulkan loader, which is trusted as any system library is.
        let entry = unsafe { ash::Entry::load() }
            .map_err(|error| Error::Unsupported(format!("there is no Vulkan loader: {error}")))?;
        // SAFETY: the call has no preconditions.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }?;
        let (mut layers, mut extensions) = (Vec::new(), Vec::new());
        let mut flags = vk::InstanceCreateFlags::empty();
        if offers(&offered, khr::portability_enumeration::NAME) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            flags |= vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
        }
        let application = vk::ApplicationInfo::default()
            .engine_name(c"tensorkiln")
            .api_version(vk::API_VERSION_1_2);
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&[
            vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION,
        ]);
        let mut info = vk::InstanceCreateInfo::default()
            .flags(flags)
            .application_info(&application);
        let validate = std::env::var_os("KILN_VALIDATE").is_some_and(|value| value == "1");
        if validate {
            layers.push(c"VK_LAYER_KHRONOS_validation".as_ptr());
            extensions
                .extend([ext::debug_utils::NAME, ext::validation_features::NAME].map(CStr::as_ptr));
            info = info.push_next(&mut checks);
        }
        let info = info
            .enabled_layer_names(&layers)
            .enabled_extension_names(&extensions);
        // SAFETY: all that `info` points to outlives the call.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(|result| {
            Error::Unsupported(format!("Vulkan does not start: {result} ({result:?})"))
        })?;
        if validate {
            use vk::DebugUtilsMessageSeverityFlagsEXT as Severity;
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(Severity::WARNING | Severity::ERROR)
                .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
                .pfn_user_callback(Some(keep_message));
            let utilities = ext::debug_utils::Instance::new(&entry, &raw);
            // SAFETY: the extension is enabled, and the messenger lives as long as the instance.
            unsafe { utilities.create_debug_utils_messenger(&info, None) }?;
        }
        Ok(Instance { entry, raw })
    }
}

pub(super) fn offers(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions
        .iter()
        .any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

/// Fails if the validation layers have spoken since the last call.
pub(super) fn validated() -> Result<(), Error> {
    let messages = std::mem::take(&mut *MESSAGES.lock().unwrap_or_else(PoisonError::into_inner));
    if messages.is_empty() {
        Ok(())
    } else {
        Err(Error::Validation(messages.join("\n")))
    }
}

unsafe extern "system" fn keep_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: Vulkan passes valid data, whose message is a C string.
    let message = unsafe { (*data).message_as_c_str() }.unwrap_or_default();
    MESSAGES
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .push(message.to_string_lossy().into());
    vk::FALSE
}
