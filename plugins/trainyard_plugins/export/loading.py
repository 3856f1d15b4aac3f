"""How an export is loaded, and what a server will refuse of it."""

from pathlib import Path

from trainyard.host.hub import tokenizer_name
from trainyard.plan import Plan

VLLM_RANK = 16  # the largest that it takes unless it is told


def _auto_kind(plan: Plan) -> str:
    if plan.config.task.has_score_head:
        return "SequenceClassification"
    if plan.config.model.sees:
        return "ImageTextToText"
    if not plan.config.model.is_hugging_face:
        return "CausalLM"
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING  # a model of the user's own is exported without it

    from trainyard_plugins.models.hf.architecture import load_config

    return "CausalLM" if type(load_config(plan)) in MODEL_FOR_CAUSAL_LM_MAPPING else "MultimodalLM"


def base_name(plan: Plan) -> str:
    """Returns a name for the starting model that holds in any directory."""
    base = Path(plan.config.model.path or "").expanduser()
    return str(base.resolve()) if base.is_dir() else plan.config.model.path or ""


def load_line(plan: Plan, out: Path, adapter: bool) -> str:
    kind = _auto_kind(plan)
    if not adapter:
        return f"transformers.AutoModelFor{kind}.from_pretrained({str(out)!r})"
    if kind in ("ImageTextToText", "MultimodalLM"):  # PEFT has no auto class for these
        base = f"transformers.AutoModelFor{kind}.from_pretrained({base_name(plan)!r})"
        return f"peft.PeftModel.from_pretrained({base}, {str(out)!r})"
    arguments = [repr(str(out))]
    if plan.config.task.has_score_head:  # an adapter has no config.json to say these
        arguments.append("num_labels=1")
        if plan.data and plan.data.pad_token is not None:
            arguments.append(f"pad_token_id={plan.data.pad_token}")
    return f"peft.AutoPeftModelFor{kind}.from_pretrained({', '.join(arguments)})"


def server_remarks(plan: Plan, adapter: bool) -> list[str]:
    config, remarks = plan.config, []
    if adapter and config.lora.modules:
        remarks.append("vLLM refuses an adapter that holds whole modules. To serve it, export without --adapter.")
    if adapter and config.lora.rank > VLLM_RANK:
        remarks.append(f"vLLM refuses a rank above {VLLM_RANK} unless --max-lora-rank is at least {config.lora.rank}.")
    if adapter and config.model.quantize != "none":
        remarks.append(
            "These adapters learned on rounded weights. On the unrounded ones they give a slightly other model."
        )
    if not config.model.is_custom and tokenizer_name(config) == "bytes":
        remarks.append("llama.cpp's converter knows tokenizers by a list, and refuses the bytes tokenizer.")
    return remarks
