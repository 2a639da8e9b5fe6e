"""The flags under which the cost models hold. Any other may change the model or a step's work.

Forks add flags that nobody can list, so this lists the harmless ones, of Megatron-LM d98e8a64dd,
its older releases and Megatron-DeepSpeed 4efb479d.
"""

from tuner.command.flags import Flags

_READ = """
    num-layers encoder-num-layers hidden-size ffn-hidden-size num-attention-heads kv-channels
    group-query-attention num-query-groups num-key-value-heads seq-length encoder-seq-length *vocab*
    swiglu quick-geglu untie-* multi-latent-attention *-lora-rank qk-* v-head-dim mtp-* mamba-*
    hybrid-*-pattern num-experts topk expert-interval moe-ffn-hidden-size moe-layer-*
    moe-shared-expert-* moe-router-* *-dropout bf16 fp16* fp8* *-batch-size step-batch-size-*
"""
_LAYOUT = """
    *-model-parallel-* context-parallel-size *expert*-parallel-size sequence-parallel cp-comm-type
    ds-sequence-parallel-size force-ds-sequence-parallel *-context-parallel* *-pipeline-* *-vp-*
    standalone-embedding-stage recompute-* *checkpoint* *-activations *overlap* tp-comm-* ddp-*
    DDP-impl *-ddp *distributed* distrib-* *fsdp* *-sharding* deepspeed* zero-* *-wgrad* wgrad-*
    *-param-gather *-in-bf16 *-in-fp32 fp32-* *-dtype *optimizer* *cuda-graph* use-tp-pp-dp-mapping
    *nccl* *sharp* *-stream* *-communication-* *-allreduce local-rank empty-unused-memory-level
    no-scatter-gather-* *symmetric-* *-grad-reduce *gloo* *-p2p
"""
_KERNELS = """
    *fusion* *fuse* *flash-att* attention-backend transformer-impl use-mcore-models te-* use-te-*
    use-legacy-models mla-* moe-grouped-gemm moe-token-* moe-*capacity* moe-*deepep* moe-hybridep-*
    moe-flex-* moe-pad-* moe-use-* moe-apply-* moe-input-* disable-moe-* create-moe-param-group
    disable-bf16-* use-tutel manual-gc* deterministic-mode first-last-layers-bf16 keep-fp8-*
    no-fp8-* *-mxfp8-*
"""
_SMALL_PARTS = """
    *position-embedding* *rotary* *rope* yarn-* mscale* normalization norm-epsilon *layernorm*
    *layer-norm *-bias *-bias-* squared-relu openai-gelu *-layer-scaling softmax-* reset-* *-mask*
"""
_TRAINING = """
    lr* *-lr *warmup* *weight-decay* apply-wd-* adam-* sgd-* clip-* *loss-scale* hysteresis *-coeff
    *-scheduler calculate-per-token-loss *init* seed train-* eval-* *valid* test-* finetune sft*
    *-to-skip skip-train-* decrease-batch-* phase-transition-* start-eval-* *mup mup-*
    cpu-torch-adam
"""
_AROUND = """
    *data* *token*-type tokenizer-* *-tokenizer* tiktoken-* merge-file special-tokens split fim-*
    trust-remote-code *num-workers *mmap* use-pin-memory *-cache-* bert-no-binary-head mask-prob
    short-seq-prob save* no-save-* async-* load load-tag load-main-* no-load-* *ckpt* replication*
    *-persistent-* log* no-log-* *-logging *logger* timing-* no-barrier-* *tensorboard* *wandb*
    mlflow-* comet-* codecarbon-* *profile* *memory-history memory-snapshot-* nvtx-* *straggler*
    exit-* kill-switch-* trigger-path adlr-* *check-* rerun-* result-* *ft-package *ft-timeouts
    inprocess-* flight-recorder-* app-tag-* otel-* enable-experimental *-msc fake-process-group
"""
_KNOWN = f"{_READ} {_LAYOUT} {_KERNELS} {_SMALL_PARTS} {_TRAINING} {_AROUND}".split()
# These match a pattern above, and do change the work.
_OTHER_WORK = ("rl-*", "logits-*", "*teacher*", "vision-*", "cpu-offloading*", "lora-*", "dpo-*")
_IDLE = ("0", "false", "none", "standard")


def unknown_in(flags: Flags) -> list[str]:
    """The flags that the cost models do not know, without those whose value turns them off."""
    is_hybrid = flags.has("hybrid-*-pattern")  # whose pattern says what its --spec builds
    names = flags.without(*_KNOWN, *["spec"] * is_hybrid).names + flags.only(*_OTHER_WORK).names
    names += ["num-experts"] * (len(set((flags.value("num-experts") or "").split())) > 1)
    return [f"--{n}" for n in dict.fromkeys(names) if str(flags.value(n)).lower() not in _IDLE]
