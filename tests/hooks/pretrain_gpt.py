"""Another team's training script: stock Megatron only, with two flags of its own.

It also notes which experts each router chose, and with what bias, so that a test can replay the run.
"""

import sys
from collections import defaultdict
from functools import partial

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_args, get_run_config, global_vars, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.losses import build_loss_func


def own_flags(parser):
    parser.add_argument("--trace-to", help="Save each rank's routing as TRACE_TO.<rank>.")
    parser.add_argument("--status", type=int, help="Exit with this status after training.")
    return parser


class Trace(Callback):
    """`steps[step][layer]` lists a (logits, bias, chosen experts) triple for each micro-batch."""

    def __init__(self):
        self.steps, self.step = defaultdict(dict), None

    def on_train_start(self, context):
        for name, module in context.model[0].named_modules():
            if name.endswith("mlp.router"):
                module.register_forward_hook(self.note)

    def on_train_step_start(self, context):
        self.step = context.train_state.iteration + 1

    @torch.no_grad()
    def note(self, router, inputs, output):
        if router.training:
            logits = inputs[0].flatten(0, 1).float() @ router.weight.float().T
            bias = None if router.expert_bias is None else router.expert_bias.clone()
            self.steps[self.step].setdefault(router.layer_number, []).append((logits, bias, output[1]))

    def on_train_end(self, context):
        torch.save(dict(self.steps), f"{get_args().trace_to}.{get_args().rank}")


def forward_step(batches, model):
    batch = {key: value.cuda() for key, value in next(batches).items()}
    losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return losses, partial(build_loss_func(get_run_config()), batch["loss_mask"], model=model)


def datasets(samples, vp_stage=None):
    return build_gpt_datasets(samples, vp_stage)


datasets.is_distributed = True


def main(callbacks=()):
    args = parse_and_validate_args(own_flags)
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        data_cfg=argument_utils.gpt_data_config_from_args(args),
    )
    global_vars.set_run_config(config)
    callbacks = [*callbacks, Trace()] if args.trace_to else list(callbacks)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, callbacks=callbacks)
    print("The script's last words")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    if args.status:
        sys.exit(args.status)


if __name__ == "__main__":
    main()
