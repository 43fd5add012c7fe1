#include "core/models/encoders/tensor_names.h"

#include <array>

namespace slideaug {
namespace {

using Rule = StateDict::RenamingRule;

// `transformers` saves the names of its version 4, and since version 5 has other names in memory.
constexpr auto kTransformersRules = std::to_array<Rule>({
    {R"(\bembeddings\.(patch_embeddings\.projection|patch_embedding)\.)", "patch_embed.proj."},
    {R"(\bembeddings\.(cls_token|class_embedding)$)", "cls_token"},
    {R"(\bembeddings\.(position_embeddings|position_embedding\.weight)$)", "pos_embed"},
    {R"(\bembeddings\.(mask_token|register_tokens|position_ids)$)", R"(\1)"},
    {R"(\b(?:encoder\.)?layers?\.(\d+)\.)", R"(blocks.\1.)"},
    {R"(\bpre_layrnorm\.)", "norm_pre."},
    {R"(\b(post_)?layernorm\.)", "norm."},
    {R"(\.(layernorm_before|layer_norm1)\.)", ".norm1."},
    {R"(\.(layernorm_after|layer_norm2)\.)", ".norm2."},
    {R"(\.(attention\.attention|attention|self_attn)\.)", ".attn."},
    {R"(\.attn\.(q|k|v)(?:uery|ey|alue)\.)", R"(.attn.\1_proj.)"},
    {R"(\.attn\.(output\.dense|o_proj|out_proj)\.)", ".attn.proj."},
    {R"(\.(intermediate\.dense|mlp\.weights_in)\.)", ".mlp.fc1."},
    {R"(\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.)", ".mlp.fc2."},
    {R"(\.layer_scale(\d)\.lambda1$)", R"(.ls\1.gamma)"},
});

constexpr auto kDinov2Rules = std::to_array<Rule>({
    {R"(\bregister_tokens$)", "reg_token"},
    {R"(\.mlp\.w12\.)", ".mlp.fc1."},
    {R"(\.mlp\.w3\.)", ".mlp.fc2."},
    {R"(\.ls(\d)\.weight$)", R"(.ls\1.gamma)"},
});

}  // namespace

void ConvertToTimmNames(StateDict& weights, bool is_transformers_model) {
  if (is_transformers_model) weights.RenameTensors(kTransformersRules);
  weights.RenameTensors(kDinov2Rules);
}

}  // namespace slideaug
