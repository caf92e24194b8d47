"""Train a small model, note what Megatron's live model computes, and load its export."""

import torch

from megatron_patches.export import export_run
from tests.support.training import routers
from tests.training.nano import train

# No two widths are equal, so that a transposed or misplaced block cannot pass.
SIZES = {
    "hidden_size": 48,
    "num_attention_heads": 6,
    "kv_channels": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
    "num_experts": 12,
    "moe_shared_expert_intermediate_size": 40,
}
SETTINGS = (
    *(f"megatron.{name}={value}" for name, value in SIZES.items()),
    *("megatron.eval_iters=0", "megatron.train_iters=1", "megatron.save_interval=1"),
)
#: Several chunks of the delta rule.
TOKENS = torch.randint(1024, (2, 75), generator=torch.Generator().manual_seed(0))
#: Of the largest logit. A wrong formula gives errors near 1.
TOLERANCE = 1e-4


class Observe:
    """After training: the logits of TOKENS, and for each router the sorted experts of each token."""

    def __init__(self, scramble):
        self.scramble = scramble

    def on_train_start(self, context):
        torch.manual_seed(1)
        for parameter in context.model[0].parameters():
            if self.scramble and parameter.dim() == 1:  # norms start at zero, where a mix-up would not show
                parameter.data.normal_(std=0.3)

    def on_train_end(self, context):
        chosen = []

        def note(router, inputs, output):
            experts = output[1].nonzero()[:, 1] if output[1].dtype == torch.bool else output[1]
            chosen.append(experts.view(*TOKENS.T.shape, -1).transpose(0, 1).sort().values)

        for router in routers(context):
            if not router.is_mtp_layer:
                router.register_forward_hook(note)
        with torch.no_grad():
            logits = context.model[0].eval()(TOKENS, torch.arange(TOKENS.shape[1]).expand_as(TOKENS), None)
        self.result = logits, torch.stack(chosen)


def observed(run, *overrides, scramble=True):
    return train(run, *SETTINGS, *overrides, probe=Observe(scramble)).ok().results[0]


def exported(run, out, **options):
    export_run(run, out, **options)
    return out


def load(folder, **options):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def gates(model):
    return [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]


@torch.no_grad()
def run_model(model):
    """What `Observe` gives, from transformers' model."""
    chosen = []
    hooks = [
        gate.register_forward_hook(lambda _, inputs, output: chosen.append(output[2].sort().values))
        for gate in gates(model)
    ]
    logits = model(TOKENS).logits
    for hook in hooks:
        hook.remove()
    return logits, torch.stack(chosen).unflatten(1, TOKENS.shape)


def assert_computes(model, expected):
    logits, experts = run_model(model)
    wanted = expected[0][..., : logits.shape[-1]]
    error = ((logits - wanted).abs().max() / wanted.abs().max()).item()
    print("largest error:", error)
    assert torch.equal(experts, expected[1]) and error < TOLERANCE


def saved_weights(folder):
    from safetensors.torch import load_file

    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat_tokenizer(folder, texts, start_token=False):
    """A chat model's tokenizer of 304 tokens, as transformers saves it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>"])
    named = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    named |= {"bos_token": "<|im_start|>", "add_bos_token": True} if start_token else {}
    templates = {"default": TEMPLATE, "tool_use": "{{ tools }}"}
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=templates, **named).save_pretrained(
        folder
    )
    return folder
