"""Answers a question with the help of tools, through `/v1/responses` and OpenAI's client.

pip install openai
tokenplane serve ibm-granite/granite-3.1-1b-a400m-instruct
python examples/agent.py "How many lamps are in stock?"
"""

import argparse
import json
import os

from openai import OpenAI
from openai.types.responses import FunctionToolParam, ResponseFunctionToolCall

MAX_TURNS = 8
STOCK = {"lamp": 17, "desk": 4, "chair": 0}
PRICES = {"lamp": 25, "desk": 180, "chair": 60}


def count_stock(product: str) -> dict[str, object]:
    """Get how many of a product are in stock."""
    return {"product": product, "in_stock": STOCK[product]}


def get_price(product: str) -> dict[str, object]:
    """Get the price of a product."""
    return {"product": product, "euros": PRICES[product]}


FUNCTIONS = {function.__name__: function for function in (count_stock, get_price)}
PARAMETERS: dict[str, object] = {
    "type": "object",
    "properties": {"product": {"type": "string", "enum": list(STOCK)}},
    "required": ["product"],
    "additionalProperties": False,
}
TOOLS: list[FunctionToolParam] = [
    {"type": "function", "name": name, "description": function.__doc__, "parameters": PARAMETERS, "strict": False}
    for name, function in FUNCTIONS.items()
]


def run_tool(call: ResponseFunctionToolCall) -> str:
    """Run one of the model's calls, and return its result as JSON. A mistake is reported, so that it can try again."""
    try:
        result = json.dumps(FUNCTIONS[call.name](**json.loads(call.arguments)))
    except (KeyError, TypeError, ValueError) as error:
        result = json.dumps({"error": repr(error)})
    print(f"{call.name}({call.arguments}) -> {result}")
    return result


def answer(client: OpenAI, model: str, question: str) -> str:
    """Let the model call tools until it answers. The server stores nothing, so each request has the whole history."""
    history: list = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        response = client.responses.create(model=model, input=history, tools=TOOLS, temperature=0)
        if response.status != "completed":
            raise SystemExit("The model ran out of tokens.")
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        history += response.output
        for call in calls:
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": run_tool(call)})
    raise SystemExit(f"The model gave no answer in {MAX_TURNS} turns.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Answer a question about a shop's stock and prices.")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    arguments = parser.parse_args()
    with OpenAI(base_url=arguments.url, api_key=os.environ.get("TOKENPLANE_API_KEY", "unused")) as client:
        print(answer(client, client.models.list().data[0].id, arguments.question))


if __name__ == "__main__":
    main()
