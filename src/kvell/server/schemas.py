"""The fields of each request body. `SamplingParams` checks the ranges of sampling fields, and `text` the messages."""

from __future__ import annotations

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kvell.sampling.params import MAX_LOGPROBS


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _refuse(value: object) -> None:
    raise ValueError("This field is not supported; leave it out")


def _refuse_if_set(value: object) -> None:
    if value:
        _refuse(value)


Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]  # without fail_fast, each bad item costs an error object
Integer = Annotated[int, BeforeValidator(_not_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
TopCount = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_not_boolean)]
Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
TokenId = Annotated[int, Field(strict=True)]
Unsupported = Annotated[Any, AfterValidator(_refuse_if_set)]  # ignoring it would give an answer to another question
UnsupportedEvenIfEmpty = Annotated[Any, AfterValidator(_refuse)]  # where 0 or {} asks for something too


class Fields(BaseModel):
    """Unknown fields are ignored, and a null means "not set"."""

    model_config = ConfigDict(defer_build=True)  # validators are built on first use, not at start-up

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class Body(Fields):
    model: str = ""
    tenant: Any = None  # the server overwrites it, from the API key


AnyBody = TypeVar("AnyBody", bound=Body)


class StreamOptions(Fields):
    include_usage: bool = False


class NamedSchema(Fields):
    schema_: Any = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """Chat completions nest the schema in `json_schema`; the other APIs give it directly."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Fields):
    json_: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: Unsupported = None
    whitespace_pattern: Unsupported = None


class TransferParams(Fields):
    """Addresses and block ids in it are never read."""

    do_remote_decode: bool = False


class SamplingFields(Fields):
    """Those that `SamplingParams` takes as they are, under the same names and with its own defaults."""

    n: Integer = 1
    min_tokens: Integer = 0
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    min_p: Number | None = None
    repetition_penalty: Number | None = None
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    seed: Integer | None = None
    stop: Annotated[Items[str], BeforeValidator(_as_list)] = []
    stop_token_ids: Items[TokenId] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None
    priority: Integer = 0
    slo_ttft_ms: Milliseconds | None = None
    slo_tbt_ms: Milliseconds | None = None


class GenerationBody(Body, SamplingFields):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logit_bias: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    best_of: Integer | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    kv_transfer_params: TransferParams | None = None

    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    prompt_logprobs: UnsupportedEvenIfEmpty = None
    truncate_prompt_tokens: Unsupported = None
    use_beam_search: Unsupported = None


class TemplateFields(Fields):
    tools: Items[dict[str, Any]] | None = None
    tool_choice: Any = "auto"
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    chat_template: Unsupported = None


class CompletionBody(GenerationBody):
    prompt: Any
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[TopCount | None, BeforeValidator(lambda value: None if value is False else value)] = None
    suffix: Unsupported = None


class ChatBody(GenerationBody, TemplateFields):
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: TopCount = 0
    parallel_tool_calls: bool = True
    audio: Unsupported = None
    echo: Unsupported = None
    functions: Unsupported = None


class BlocksBody(Body):
    """The fields that /v1/messages and /v1/responses share with a chat."""

    stream: bool = False
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    min_p: Number | None = None
    repetition_penalty: Number | None = None
    seed: Integer | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None
    priority: Integer = 0
    slo_ttft_ms: Milliseconds | None = None
    slo_tbt_ms: Milliseconds | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    kv_transfer_params: TransferParams | None = None

    def as_chat(self, **fields: Any) -> ChatBody:
        return ChatBody.model_construct(**{name: getattr(self, name) for name in BlocksBody.model_fields}, **fields)


class TokenizeBody(Body, TemplateFields):
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None  # by default, only for a prompt: a template writes its own
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Items[TokenId]
