//! The least of Vulkan that shares memory and semaphores, and copies. It needs no display.

use std::error::Error;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};

use ash::khr::{external_memory_fd, external_semaphore_fd};
use ash::vk;
use cuda_core::Uuid;
use cuda_core::interop::external::{Dedication, ExternalMemory, SemaphoreKind};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MEMORY: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD;
const SEMAPHORE: vk::ExternalSemaphoreHandleTypeFlags =
    vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD;
/// Every family of NVIDIA's can copy.
const FAMILY: u32 = 0;

/// A device and its first queue. They and all that they make last as long as the process.
pub(crate) struct Vulkan {
    instance: ash::Instance,
    physical: vk::PhysicalDevice,
    device: ash::Device,
    queue: vk::Queue,
}

/// A buffer that fills an allocation.
#[derive(Clone, Copy)]
pub(crate) struct Shared {
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    bytes: usize,
    dedication: Dedication,
}

impl Vulkan {
    /// Opens the GPU with that UUID. Vulkan's order of devices is not CUDA's.
    pub(crate) fn open(uuid: Uuid) -> Result<Self> {
        // SAFETY: the loader is never unloaded, and each structure outlives the call that takes it.
        unsafe {
            let loader = libloading::Library::new("libvulkan.so.1");
            let loader = Box::leak(Box::new(loader.map_err(|_| "libvulkan.so.1 did not load")?));
            let get_instance_proc_addr = *loader.get("vkGetInstanceProcAddr")?;
            let entry = ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr });
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
            let options = vk::InstanceCreateInfo::default().application_info(&application);
            let instance = entry.create_instance(&options, None)?;
            let has_uuid = |&physical: &vk::PhysicalDevice| {
                let mut id = vk::PhysicalDeviceIDProperties::default();
                let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut id);
                instance.get_physical_device_properties2(physical, &mut properties);
                id.device_uuid == uuid.0
            };
            let physical = instance.enumerate_physical_devices()?.into_iter().find(has_uuid);
            let physical = physical.ok_or(format!("Vulkan has no device {uuid}"))?;
            let queue = vk::DeviceQueueCreateInfo::default().queue_family_index(FAMILY);
            let queues = [queue.queue_priorities(&[1.0])];
            let extensions =
                [external_memory_fd::NAME.as_ptr(), external_semaphore_fd::NAME.as_ptr()];
            let mut features =
                vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
            let options = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .enabled_extension_names(&extensions)
                .push_next(&mut features);
            let device = instance.create_device(physical, &options, None)?;
            let queue = device.get_device_queue(FAMILY, 0);
            Ok(Self { instance, physical, device, queue })
        }
    }

    /// A buffer on new memory, which can be exported.
    pub(crate) fn allocate(&self, bytes: usize, dedication: Dedication) -> Result<Shared> {
        let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(MEMORY);
        self.bind(bytes, dedication, vk::MemoryAllocateInfo::default().push_next(&mut export))
    }

    /// A buffer on Ferrule's memory.
    pub(crate) fn import(&self, memory: ExternalMemory) -> Result<Shared> {
        let descriptor = memory.descriptor.into_raw_fd();
        let mut import = vk::ImportMemoryFdInfoKHR::default().handle_type(MEMORY).fd(descriptor);
        let options = vk::MemoryAllocateInfo::default().push_next(&mut import);
        self.bind(memory.bytes, memory.dedication, options)
    }

    fn bind(
        &self,
        bytes: usize,
        dedication: Dedication,
        options: vk::MemoryAllocateInfo<'_>,
    ) -> Result<Shared> {
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(MEMORY);
        let usage = vk::BufferUsageFlags::TRANSFER_SRC | vk::BufferUsageFlags::TRANSFER_DST;
        let description = vk::BufferCreateInfo::default()
            .size(bytes as u64)
            .usage(usage)
            .push_next(&mut external);
        // SAFETY: the handles are this device's, and each structure outlives the call that takes it.
        unsafe {
            let buffer = self.device.create_buffer(&description, None)?;
            let needs = self.device.get_buffer_memory_requirements(buffer);
            let types =
                self.instance.get_physical_device_memory_properties(self.physical).memory_types;
            let suits = |&index: &u32| {
                let flags = types[index as usize].property_flags;
                needs.memory_type_bits >> index & 1 == 1
                    && flags.contains(vk::MemoryPropertyFlags::DEVICE_LOCAL)
            };
            let index =
                (0..u32::BITS).find(suits).ok_or("no memory of the device suits a buffer")?;
            let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().buffer(buffer);
            let mut options = options.allocation_size(needs.size).memory_type_index(index);
            if dedication == Dedication::Dedicated {
                options = options.push_next(&mut dedicated);
            }
            let memory = self.device.allocate_memory(&options, None)?;
            self.device.bind_buffer_memory(buffer, memory, 0)?;
            Ok(Shared { buffer, memory, bytes: needs.size as usize, dedication })
        }
    }

    /// A new descriptor for memory from [`Vulkan::allocate`].
    pub(crate) fn export(
        &self,
        Shared { memory, bytes, dedication, .. }: Shared,
    ) -> Result<ExternalMemory> {
        let request = vk::MemoryGetFdInfoKHR::default().memory(memory).handle_type(MEMORY);
        let calls = external_memory_fd::Device::new(&self.instance, &self.device);
        // SAFETY: the memory is this device's, and the descriptor is new.
        let descriptor = unsafe { OwnedFd::from_raw_fd(calls.get_memory_fd(&request)?) };
        Ok(ExternalMemory { descriptor, bytes, dedication })
    }

    /// A new semaphore, and a descriptor for it.
    pub(crate) fn semaphore(&self, kind: SemaphoreKind) -> Result<(vk::Semaphore, OwnedFd)> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(match kind {
            SemaphoreKind::Binary => vk::SemaphoreType::BINARY,
            SemaphoreKind::Timeline => vk::SemaphoreType::TIMELINE,
        });
        let mut export = vk::ExportSemaphoreCreateInfo::default().handle_types(SEMAPHORE);
        let options =
            vk::SemaphoreCreateInfo::default().push_next(&mut kind).push_next(&mut export);
        let calls = external_semaphore_fd::Device::new(&self.instance, &self.device);
        // SAFETY: each structure outlives the call that takes it, and the descriptor is new.
        unsafe {
            let semaphore = self.device.create_semaphore(&options, None)?;
            let request =
                vk::SemaphoreGetFdInfoKHR::default().semaphore(semaphore).handle_type(SEMAPHORE);
            Ok((semaphore, OwnedFd::from_raw_fd(calls.get_semaphore_fd(&request)?)))
        }
    }

    /// Commands that take the buffer from CUDA, copy its second `half` bytes over its first, and give
    /// it back.
    pub(crate) fn record_copy(&self, shared: Shared, half: usize) -> Result<vk::CommandBuffer> {
        let device = &self.device;
        let access = vk::AccessFlags::TRANSFER_READ | vk::AccessFlags::TRANSFER_WRITE;
        let whole = vk::BufferMemoryBarrier::default().buffer(shared.buffer).size(vk::WHOLE_SIZE);
        let pass = |from, to| whole.src_queue_family_index(from).dst_queue_family_index(to);
        let take = pass(vk::QUEUE_FAMILY_EXTERNAL, FAMILY).dst_access_mask(access);
        let give = pass(FAMILY, vk::QUEUE_FAMILY_EXTERNAL).src_access_mask(access);
        let region = vk::BufferCopy::default().src_offset(half as u64).size(half as u64);
        // SAFETY: the handles are this device's, and the buffer holds both halves.
        unsafe {
            let options = vk::CommandPoolCreateInfo::default().queue_family_index(FAMILY);
            let pool = device.create_command_pool(&options, None)?;
            let options = vk::CommandBufferAllocateInfo::default().command_pool(pool);
            let commands = device.allocate_command_buffers(&options.command_buffer_count(1))?[0];
            let reuse = vk::CommandBufferUsageFlags::SIMULTANEOUS_USE;
            let barrier = |barrier| {
                let all = vk::PipelineStageFlags::ALL_COMMANDS;
                device.cmd_pipeline_barrier(
                    commands,
                    all,
                    all,
                    Default::default(),
                    &[],
                    &[barrier],
                    &[],
                );
            };
            device.begin_command_buffer(
                commands,
                &vk::CommandBufferBeginInfo::default().flags(reuse),
            )?;
            barrier(take);
            device.cmd_copy_buffer(commands, shared.buffer, shared.buffer, &[region]);
            barrier(give);
            device.end_command_buffer(commands)?;
            Ok(commands)
        }
    }

    /// Queues `commands` between a wait and a signal. A binary semaphore ignores its value.
    pub(crate) fn submit(
        &mut self,
        wait: (vk::Semaphore, u64),
        commands: vk::CommandBuffer,
        signal: (vk::Semaphore, u64),
    ) -> Result<()> {
        use std::slice::from_ref;
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(from_ref(&wait.1))
            .signal_semaphore_values(from_ref(&signal.1));
        let batch = vk::SubmitInfo::default()
            .wait_semaphores(from_ref(&wait.0))
            .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS])
            .command_buffers(from_ref(&commands))
            .signal_semaphores(from_ref(&signal.0))
            .push_next(&mut values);
        // SAFETY: the handles are this device's, and the borrow keeps other threads off the queue.
        Ok(unsafe { self.device.queue_submit(self.queue, &[batch], vk::Fence::null()) }?)
    }
}
