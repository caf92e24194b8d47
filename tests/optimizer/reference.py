"""Qwen's recipe in float64 NumPy, one matrix at a time. It knows a weight only by its name and the flags."""

import re

import numpy as np

#: Polar Express (arXiv 2505.16932), with its safety factor.
POLAR_EXPRESS = [
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
    (1.8726, -1.2307, 0.3585),
    (1.8564, -1.2132, 0.3568),
    (1.8750, -1.2500, 0.3750),
]
RECIPE = {
    "muon_momentum": 0.95,
    "muon_nesterov": True,
    "muon_coefficient_type": "polar_express",
    "muon_num_ns_steps": 8,
    "muon_scale_mode": "spectral",
    "muon_extra_scale_factor": 0.2,
    "muon_split_qkv": True,
    "muon_split_qkv_per_head": True,
    "muon_split_mla_qkv": True,
    "moe_router_skip_muon": True,
    "clip_grad": 0.5,
}
#: The first pattern that a name matches gives its kind.
KINDS = {
    "qkv": r"linear_qkv\.weight",
    "delta net input": r"in_proj\.weight",
    "latent query": r"linear_q(_up)?_proj\.weight",
    "latent key and value": r"linear_kv_up_proj\.weight",
    "latent down": r"linear_(q|kv)_down_proj\.weight",
    "mixer output": r"(linear_proj|out_proj)\.weight",
    "stacked gate and up": r"experts\.fc1",
    "stacked down": r"experts\.fc2",
    "gate and up": r"linear_fc1\.weight\d*",
    "down": r"linear_fc2\.weight\d*",
    "expert latent": r"fc\d_latent_proj\.weight",
    "mtp input": r"eh_proj\.weight",
    "router": r"router\.weight",
    "embedding": r"(word|position)_embeddings\.weight",
    "head": r"output_layer\.weight",
    "gated residual": r"(down|up|write)_weight",
    "shared expert's gate": r"gate_weight",
    "convolution": r"conv1d\.weight",
    "vector": r"norm[._]weight|bias\d*|A_log",
}
WHOLE = {"latent down", "mixer output", "stacked down", "down", "expert latent", "mtp input"}


def kind_of(name):
    return next(kind for kind, pattern in KINDS.items() if re.search(f"({pattern})$", name))


def orthogonalised(matrix, flags):
    """The iteration, as the odd polynomial that it is of each singular value."""
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    values = values / max(np.linalg.norm(matrix), 1e-14)
    simple = flags["muon_coefficient_type"] == "simple"
    for step in range(flags["muon_num_ns_steps"]):
        a, b, c = (3.4445, -4.7750, 2.0315) if simple else POLAR_EXPRESS[step]
        values = a * values + b * values**3 + c * values**5
    rows, columns = matrix.shape
    size = max(rows, columns) if flags["muon_scale_mode"] == "spectral" else rows / columns
    return flags["muon_extra_scale_factor"] * size**0.5 * (left * values) @ right


def heads_of(kind, flags):
    """Each head's projection and height, in the order of the rows."""
    if kind == "qkv":
        groups = flags["num_query_groups" if flags["group_query_attention"] else "num_attention_heads"]
        queries = flags["num_attention_heads"] // groups
        group = ["q"] * queries + ["gate"] * queries * flags["attention_output_gate"] + ["k", "v"]
        return [(part, flags["kv_channels"]) for part in group * groups]
    if kind == "delta net input":
        keys, values = (
            [flags[f"linear_{x}_head_dim"]] * flags[f"linear_num_{x}_heads"] for x in ("key", "value")
        )
        parts = {"q": keys, "k": keys, "v": values, "gate": [*values, len(values), len(values)]}
        return [(part, height) for part, heights in parts.items() for height in heights]
    second = "qk_pos_emb_head_dim" if kind == "latent query" else "v_head_dim"
    return [("content", flags["qk_head_dim"]), ("other", flags[second])] * flags["num_attention_heads"]


def matrices_of(kind, rows, flags):
    """The rows of each matrix that Muon takes. AdamW takes the rows that are left."""
    is_latent = kind in ("latent query", "latent key and value")
    if kind in WHOLE or (is_latent and not flags["muon_split_mla_qkv"]):
        return [np.arange(rows)]
    if kind == "router":
        return [] if flags["moe_router_skip_muon"] else [np.arange(rows)]
    if kind.endswith("gate and up"):
        return np.split(np.arange(rows), 2 if flags["swiglu"] else 1)
    if not is_latent and kind not in ("qkv", "delta net input"):
        return []
    matrices, start = {}, 0
    for part, height in heads_of(kind, flags):
        key = start if flags["muon_split_qkv_per_head"] else part if flags["muon_split_qkv"] else "all"
        if part != "gate":
            matrices.setdefault(key, []).extend(range(start, start + height))
        start += height
    assert start == rows
    return list(matrices.values())


def changes(weights, gradients, flags):
    """For each step's weights and unclipped gradients, by name, what the step adds to the weights."""
    momentum, beta1, beta2 = flags["muon_momentum"], flags["adam_beta1"], flags["adam_beta2"]
    state = dict.fromkeys(gradients[0], (0.0, 0.0, 0.0))
    for step, (before, unclipped) in enumerate(zip(weights, gradients, strict=False), 1):
        norm = sum((gradient**2).sum() for gradient in unclipped.values()) ** 0.5
        change = {}
        for name, gradient in unclipped.items():
            gradient = gradient * min(1, flags["clip_grad"] / (norm + 1e-6))
            velocity, mean, square = state[name]
            state[name] = velocity, mean, square = (
                momentum * velocity + (1 - momentum) * gradient,
                beta1 * mean + (1 - beta1) * gradient,
                beta2 * square + (1 - beta2) * gradient**2,
            )
            update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)) ** 0.5 + flags["adam_eps"])
            ahead = momentum * velocity + (1 - momentum) * gradient if flags["muon_nesterov"] else velocity
            kind = kind_of(name)
            pairs = zip(update, ahead, strict=True) if kind.startswith("stacked") else [(update, ahead)]
            for result, source in pairs:
                for rows in matrices_of(kind, len(source), flags):
                    result[rows] = orthogonalised(source[rows], flags)
            decay = 0 if kind == "vector" else flags["weight_decay"]
            change[name] = -flags["lr"] * (update + decay * before[name])
        yield change
