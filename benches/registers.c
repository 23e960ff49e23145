// Has the first Vulkan device's driver compile a compute shader, and prints its statistics, one
// `name=value` a line. `registers.py` builds and calls it.
//
//     registers SHADER.spv SUBGROUP_SIZE

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <vulkan/vulkan.h>

#define TYPE(name) .sType = VK_STRUCTURE_TYPE_##name
#define CHECK(call) if ((call) < 0) return fprintf(stderr, "%s failed\n", #call), 1

enum { MAX_WORDS = 1 << 22, MAX_STATISTICS = 64 };
static uint32_t words[MAX_WORDS];

int main(int count, char **arguments) {
    FILE *file = count == 3 ? fopen(arguments[1], "rb") : NULL;
    if (!file) return fputs("usage: registers SHADER.spv SUBGROUP_SIZE\n", stderr), 2;
    size_t bytes = fread(words, 1, sizeof words, file);
    uint32_t subgroup = atoi(arguments[2]), one = 1;

    VkInstance instance;
    VkApplicationInfo application = {TYPE(APPLICATION_INFO), .apiVersion = VK_API_VERSION_1_3};
    VkInstanceCreateInfo instance_info = {TYPE(INSTANCE_CREATE_INFO), .pApplicationInfo = &application};
    CHECK(vkCreateInstance(&instance_info, NULL, &instance));
    VkPhysicalDevice physical;
    CHECK(vkEnumeratePhysicalDevices(instance, &one, &physical));

    // Drivers compile what a shader asks for, whether or not its features were enabled.
    VkDevice device;
    const char *extension = VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME;
    VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR feature = {
        TYPE(PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR), .pipelineExecutableInfo = 1};
    VkDeviceQueueCreateInfo queue = {
        TYPE(DEVICE_QUEUE_CREATE_INFO), .queueCount = 1, .pQueuePriorities = &(float){1}};
    VkDeviceCreateInfo device_info = {
        TYPE(DEVICE_CREATE_INFO), .pNext = &feature, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
        .enabledExtensionCount = 1, .ppEnabledExtensionNames = &extension};
    CHECK(vkCreateDevice(physical, &device_info, NULL, &device));

    VkComputePipelineCreateInfo info = {
        TYPE(COMPUTE_PIPELINE_CREATE_INFO), .flags = VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR,
        .stage = {TYPE(PIPELINE_SHADER_STAGE_CREATE_INFO), .stage = VK_SHADER_STAGE_COMPUTE_BIT, .pName = "main"}};
    VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size = {
        TYPE(PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO), .requiredSubgroupSize = subgroup};
    if (subgroup > 1) {
        info.stage.pNext = &size;
        info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    }
    VkPushConstantRange constants = {VK_SHADER_STAGE_COMPUTE_BIT, 0, 256};
    VkPipelineLayoutCreateInfo layout = {
        TYPE(PIPELINE_LAYOUT_CREATE_INFO), .pushConstantRangeCount = 1, .pPushConstantRanges = &constants};
    CHECK(vkCreatePipelineLayout(device, &layout, NULL, &info.layout));
    VkShaderModuleCreateInfo module = {TYPE(SHADER_MODULE_CREATE_INFO), .codeSize = bytes, .pCode = words};
    CHECK(vkCreateShaderModule(device, &module, NULL, &info.stage.module));
    VkPipelineExecutableInfoKHR executable = {TYPE(PIPELINE_EXECUTABLE_INFO_KHR)};
    CHECK(vkCreateComputePipelines(device, NULL, 1, &info, NULL, &executable.pipeline));

    VkPipelineExecutableStatisticKHR statistics[MAX_STATISTICS];
    uint32_t found = MAX_STATISTICS;
    for (uint32_t at = 0; at < found; at++) {
        statistics[at] = (VkPipelineExecutableStatisticKHR){TYPE(PIPELINE_EXECUTABLE_STATISTIC_KHR)};
    }
    PFN_vkGetPipelineExecutableStatisticsKHR read = (PFN_vkGetPipelineExecutableStatisticsKHR)
        vkGetDeviceProcAddr(device, "vkGetPipelineExecutableStatisticsKHR");
    CHECK(read(device, &executable, &found, statistics));
    for (uint32_t at = 0; at < found; at++) {
        if (statistics[at].format != VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR) continue;
        printf("%s=%" PRIu64 "\n", statistics[at].name, statistics[at].value.u64);
    }
}
