"""Command lines for pretrain_gpt.py: two well-known kinds of MoE model, made tiny."""

from pathlib import Path

SCRIPT = str(Path(__file__).with_name("pretrain_gpt.py"))
TOKENS_A_STEP, TOP_K = 8 * 16, 2

_COMMON = """
    --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 32 --swiglu --normalization RMSNorm
    --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights
    --hidden-dropout 0 --attention-dropout 0 --init-method-std 0.2 --moe-router-topk 2
    --seq-length 16 --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 8
    --train-iters 4 --lr 1e-3 --eval-interval 2 --eval-iters 1 --log-interval 1
    --mock-data --tokenizer-type NullTokenizer --vocab-size 128 --split 90,10,0 --num-workers 0
    --transformer-impl local --distributed-backend gloo --no-rope-fusion --no-masked-softmax-fusion
    --no-gradient-accumulation-fusion --no-persist-layer-norm --moe-token-dispatcher-type alltoall
"""
#: Softmax routing with an auxiliary loss, in every layer.
MIXTRAL = f"""{_COMMON}
    --num-layers 2 --num-experts 8 --group-query-attention --num-query-groups 2
    --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2
""".split()
#: A dense first layer, a shared expert, a sign bias, and top-2 from the best one of four groups.
DEEPSEEK = f"""{_COMMON}
    --num-layers 3 --moe-layer-freq [0,1,1] --num-experts 16 --moe-ffn-hidden-size 16
    --moe-shared-expert-intermediate-size 16 --moe-router-num-groups 4 --moe-router-group-topk 1
    --moe-router-score-function sigmoid --moe-router-topk-scaling-factor 2.5 --moe-router-dtype fp32
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 1e-3
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4
""".split()
