//! What all contexts share on one GPU: the weights and the pipelines.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use ash::vk;
use tensorkiln_ir::{self as ir, Code, Kernel, Launch, Plan, Program};

use super::buffer::{Buffer, Spot};
use super::device::{Device, Owned};
use super::mover::{Mover, PIECE, fill};
use crate::{Error, Options, Weights};

/// A shader's push constants, as `common.glsl` declares them.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Constants {
    /// The lengths, the workspace, the counters, then the arguments.
    pub(super) addresses: [u64; 3 + Kernel::MAX_ARGUMENTS],
    pub(super) progress: u64,
    pub(super) alarm: u64,
    pub(super) turn: u32,
    pub(super) padding: u32,
}

impl Constants {
    /// The bytes in use. Not every device has room for more than the addresses.
    pub(super) fn bytes(chained: bool) -> usize {
        if chained {
            size_of::<Self>()
        } else {
            std::mem::offset_of!(Self, progress)
        }
    }
}

type Pipelines = Vec<Owned<vk::Pipeline>>;

pub(crate) struct Resident {
    pub(super) device: Arc<Device>,
    /// Which device of the plan this is.
    pub(super) name: ir::Device,
    pub(super) layout: Owned<vk::PipelineLayout>,
    subgroup: Option<usize>,
    /// Whether its kernels use a context's inputs and outputs in place. Only one GPU can have them.
    pub(super) holds_ports: bool,
    /// The size of a scratch buffer.
    pub(super) span: usize,
    /// Each with the offset at which its weights start.
    buffers: Vec<(Buffer, usize)>,
    /// For each of this device's constants, its buffer and its offset.
    constants: HashMap<usize, (usize, usize)>,
    /// For each kernel, once a bucket has needed it.
    pipelines: Vec<OnceLock<Pipelines>>,
}

impl Resident {
    /// Puts the weights of the plan's `gpu` on the device that `options` has for it.
    pub(crate) fn load(
        plan: &Plan,
        weights: &Weights,
        gpu: usize,
        options: &Options,
    ) -> Result<Self, Error> {
        let (wanted, name) = (&plan.target.gpus[gpu], ir::Device::Vulkan(gpu));
        let device = match &options.device {
            Some(host) if gpu == 0 => Device::new(host.clone(), None, wanted, false)?,
            _ => {
                let physical = options.gpus[gpu];
                let missing = Error::Unsupported(format!("there is no Vulkan device {physical}"));
                let info = super::devices()?.into_iter().nth(physical);
                Device::open(info.ok_or(missing)?, wanted)?
            }
        };
        let limit = device.info.gpu.max_buffer.min(wanted.max_buffer);

        // Constants that are neighbours in the file share a buffer, and go up in one sweep.
        let mut spans: Vec<Range<usize>> = Vec::new();
        let mut constants = HashMap::new();
        for (index, constant) in plan
            .constants
            .iter()
            .enumerate()
            .filter(|(_, c)| c.device == name)
        {
            let (start, end) = (constant.offset, constant.offset + constant.bytes);
            match spans.last_mut() {
                Some(span)
                    if span.end + (1 << 16) >= start
                        && span.end <= start
                        && end - span.start <= limit =>
                {
                    span.end = end
                }
                _ => spans.push(start..end),
            }
            constants.insert(
                index,
                (spans.len() - 1, start - spans[spans.len() - 1].start),
            );
        }
        let buffers = spans.into_iter().map(|span| upload(&device, weights, span));
        let buffers = buffers.collect::<Result<_, _>>()?;

        let ranges = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(Constants::bytes(wanted.in_order) as u32)];
        let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
        // SAFETY: every device has 128 bytes of push constants, and those that start in order have 256.
        let layout = unsafe { device.raw.create_pipeline_layout(&info, None) }?;
        Ok(Resident {
            layout: device.own(layout, ash::Device::destroy_pipeline_layout),
            pipelines: plan.kernels.iter().map(|_| OnceLock::new()).collect(),
            subgroup: wanted.subgroup,
            holds_ports: gpu == 0 && wanted.unified && device.info.gpu.unified,
            span: wanted.span(),
            device,
            name,
            buffers,
            constants,
        })
    }

    pub(super) fn constant(&self, index: usize) -> Spot<'_> {
        let (buffer, offset) = self.constants[&index];
        let (buffer, start) = &self.buffers[buffer];
        Spot(buffer, start + offset)
    }

    /// The pipeline of each of a kernel's launches.
    pub(crate) fn pipelines(&self, program: &Program, kernel: usize) -> Result<&Pipelines, Error> {
        if let Some(built) = self.pipelines[kernel].get() {
            return Ok(built);
        }
        let built = launches(program, kernel)
            .iter()
            .map(|launch| self.build(launch));
        let built = built.collect::<Result<_, _>>()?;
        Ok(self.pipelines[kernel].get_or_init(|| built))
    }

    fn build(&self, launch: &Launch) -> Result<Owned<vk::Pipeline>, Error> {
        let device = &self.device;
        let info = vk::ShaderModuleCreateInfo::default().code(&launch.spirv);
        // SAFETY: a program is trusted, and its SPIR-V uses only what its target has.
        let module = unsafe { device.raw.create_shader_module(&info, None) }?;
        let module = device.own(module, ash::Device::destroy_shader_module);
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default();
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module.raw)
            .name(c"main");
        if let Some(subgroup) = self.subgroup {
            size.required_subgroup_size = subgroup as u32;
            let flags = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
            stage = stage.flags(flags);
            // A device with only one size need not let it be asked for.
            if device.info.subgroups != Some(subgroup..=subgroup) {
                stage = stage.push_next(&mut size);
            }
        }
        let info = vk::ComputePipelineCreateInfo::default()
            .stage(stage)
            .layout(self.layout.raw);
        // SAFETY: as above; the module and the layout are alive.
        let built = unsafe {
            device
                .raw
                .create_compute_pipelines(vk::PipelineCache::null(), &[info], None)
        };
        Ok(device.own(
            built.map_err(|(_, result)| result)?[0],
            ash::Device::destroy_pipeline,
        ))
    }
}

/// A buffer that holds a span of the weights, and where in it they start.
fn upload(
    device: &Arc<Device>,
    weights: &Weights,
    span: Range<usize>,
) -> Result<(Buffer, usize), Error> {
    if let Some(imported) = Buffer::imported(device, weights, span.clone()) {
        return Ok(imported);
    }
    let bytes = &weights.bytes()[span.clone()];
    let release =
        |piece: Range<usize>| weights.release(span.start + piece.start..span.start + piece.end);
    if !device.info.kind.shares_memory() {
        let buffer = Buffer::for_weights(device, bytes.len())?;
        Mover::for_weights(device, bytes.len())?.write(&buffer, bytes, &release)?;
        return Ok((buffer, 0));
    }
    let mut buffer = Buffer::unified(device, bytes.len())?;
    for (index, (to, from)) in buffer
        .mapped()
        .chunks_mut(PIECE)
        .zip(bytes.chunks(PIECE))
        .enumerate()
    {
        fill(to, from);
        release(index * PIECE..index * PIECE + from.len());
    }
    Ok((buffer, 0))
}

pub(super) fn launches(program: &Program, kernel: usize) -> &[Launch] {
    match &program.code[kernel] {
        Code::Vulkan(launches) => launches,
        Code::Cpu(_) => &[],
    }
}
