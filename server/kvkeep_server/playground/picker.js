// The fields of a policy's spec, made from the JSON schemas that /policies gives.

// Far below the server's defaults, so that the second message already evicts.
const SMALL = { window: 96, budget: 128, start: 0, size: 24 };
const FIRST_SPEC = { name: "sink" };

export class Picker {
  #policies;
  #select;
  #parameters;
  #about;

  constructor(element, policies, spec = FIRST_SPEC) {
    this.#policies = policies;
    this.#select = element.querySelector("select");
    this.#parameters = element.querySelector(".parameters");
    this.#about = element.querySelector(".about");
    this.#select.append(...policies.map(({ name }) => new Option(name)));
    this.#select.addEventListener("change", () => this.#show({ name: this.#select.value }));
    // A spec from before a reload may name a plug-in that the server no longer has.
    this.#show(policies.some(({ name }) => name === spec.name) ? spec : FIRST_SPEC);
  }

  /** An empty field is left to the server, which also judges the values. */
  get spec() {
    const spec = { name: this.#select.value };
    for (const input of this.#parameters.querySelectorAll("input, select")) {
      const text = input.value.trim();
      if (text) spec[input.name] = this.#properties[input.name].type === "string" ? text : literal(text);
    }
    return spec;
  }

  get #policy() {
    return this.#policies.find(({ name }) => name === this.#select.value);
  }

  get #properties() {
    return this.#policy.parameters.properties ?? {};
  }

  #show(spec) {
    this.#select.value = spec.name;
    const { name: _, ...properties } = this.#properties;
    const scored = "budget" in properties;
    // A scored policy's window follows from its budget.
    const values = { ...(scored ? { budget: SMALL.budget } : SMALL), ...spec };
    this.#parameters.replaceChildren(...Object.entries(properties).map(([name, schema]) => field(name, schema, values)));
    const caveat = scored ? " Each head chooses for itself." : "";
    this.#about.textContent = (this.#policy.description ?? "").split("\n")[0] + caveat;
  }
}

function field(name, schema, values) {
  const control = schema.enum ? menu(schema, values[name]) : textBox(schema, values[name]);
  control.name = name;
  const label = document.createElement("label");
  label.title = schema.description ?? "";
  label.append(name, control);
  return label;
}

function menu(schema, value) {
  const select = document.createElement("select");
  select.append(...schema.enum.map((choice) => new Option(shown(choice))));
  select.value = shown(value ?? schema.default ?? "");
  return select;
}

function textBox(schema, value) {
  const input = document.createElement("input");
  input.value = shown(value ?? "");
  input.placeholder = shown(schema.default ?? "auto");
  input.autocomplete = "off";
  if ([schema, ...(schema.anyOf ?? [])].some(({ minimum, type }) => type === "integer" && minimum >= 0)) {
    input.inputMode = "numeric";
  }
  return input;
}

const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function literal(text) {
  // JSON has no "007", "2." or ".5".
  if (/^(\d+\.?\d*|\.\d+)$/.test(text)) return Number(text);
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
