// The fields of a policy's spec, made from the JSON schemas that /policies gives.

// Far below the server's defaults, so that the second message already evicts.
const SMALL = { window: 96, budget: 128, start: 0, size: 24 };
const FIRST_POLICY = "sink";

export class Picker {
  #catalog;
  #select;
  #parameters;
  #about;

  /** `catalog` is the reply of /policies. */
  constructor(element, catalog, spec) {
    this.#catalog = catalog;
    this.#select = element.querySelector("select");
    this.#parameters = element.querySelector(".parameters");
    this.#about = element.querySelector(".about");
    this.#select.append(...catalog.policies.map(({ name }) => new Option(name)));
    this.#select.addEventListener("change", () => this.#show(this.#select.value));
    // A spec from before a reload may name a plug-in that the server no longer has.
    if (catalog.policies.some(({ name }) => name === spec?.name)) this.#show(spec.name, spec);
    else this.#show(FIRST_POLICY);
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

  /**
   * The spec with the change that shows most in a short chat: recall turned on, or off.
   * `resolved` is the session's policy, if it has one. It gives the sizes that the fields leave to the server.
   */
  contrast(resolved) {
    const { spec } = this;
    if (!this.#properties.recall) return spec;
    // A default of null means that the policy chooses a number itself, as auto does.
    if (spec.recall ?? this.#properties.recall.default === null) return { ...spec, recall: 0 };
    const sizes = { ...[resolved, this.#catalog.default].find((each) => each?.name === spec.name), ...spec };
    // Under fade and auto, recall is limited by the budget and not by the window.
    const window = ["fade", "auto"].includes(spec.name) ? undefined : spec.window;
    const room = window ?? (sizes.budget ? sizes.budget / 2 : sizes.window);
    return room > 1 ? { ...spec, recall: Math.floor(room / 2) } : spec;
  }

  get #policy() {
    return this.#catalog.policies.find(({ name }) => name === this.#select.value);
  }

  get #properties() {
    return this.#policy.parameters.properties ?? {};
  }

  /** Without a `spec`, the sizes are small ones. */
  #show(policy, spec) {
    this.#select.value = policy;
    const { name: _, ...properties } = this.#properties;
    const scored = "budget" in properties;
    // A scored policy's window follows from its budget.
    const values = spec ?? (scored ? { budget: SMALL.budget } : SMALL);
    this.#parameters.replaceChildren(...Object.entries(properties).map(([name, schema]) => field(name, schema, values)));
    let caveat = scored ? " Each head chooses for itself." : "";
    if (policy === "auto") caveat = " The budget is the allowance: empty it to get the server's.";
    this.#about.textContent = (this.#policy.description ?? "").split("\n")[0].replaceAll("`", "") + caveat;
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
