// The map of what each layer and head holds: a row for each head, and the stream's positions from left to right.

// In CSS pixels. The whole map fits the height that the style sheet allows, however thin that makes its rows.
const THICKEST_ROW = 14;
const LABEL_HEIGHT = 14;
const WIDEST_GAP = 2;
// The opacity of a pixel that holds anything at all. Without it, one entry in a long stream would not show.
const FAINTEST = 0.2;

const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });
const percent = (share) => `${100 * share}%`;
const clamp = (number, least, most) => Math.min(most, Math.max(least, number));

/** Cuts `length` positions into equal columns, and gives the share of each that the disjoint `ranges` cover. */
function coverage(ranges, length, columns) {
  const shares = new Float64Array(columns);
  for (const [start, end] of ranges) {
    const [from, to] = [(start * columns) / length, (end * columns) / length];
    for (let column = Math.floor(from); column < to; column++) {
      shares[column] += Math.min(to, column + 1) - Math.max(from, column);
    }
  }
  return shares;
}

function summarize({ heads }) {
  const entries = heads.map((head) => head.entries);
  const mean = entries.reduce((sum, own) => sum + own) / entries.length;
  const [fewest, most] = [Math.min(...entries), Math.max(...entries)];
  return `Entries: fewest ${count(fewest)}, mean ${count(mean)}, most ${count(most)}`;
}

/** Resizes and clears a canvas, and lets `draw` give the shapes. They take the canvas's CSS colour. */
function paint(canvas, width, height, draw) {
  Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  draw(context);
  context.globalCompositeOperation = "source-in";
  context.fillStyle = getComputedStyle(canvas).color;
  context.fillRect(0, 0, width, height);
}

export class HeadsMap {
  #element;
  /** The reply of /sessions/{id}/heads, or null. */
  #listing = null;
  /** The index of the head that the readout describes. */
  #chosen = 0;
  /** In lines of the canvases, which are then scaled to the map's height. */
  #rowHeight;
  #layerHeight;

  constructor(element) {
    this.#element = element;
    const rows = this.#find(".rows");
    rows.addEventListener("pointermove", (event) => this.#onPointer(event));
    rows.addEventListener("pointerdown", (event) => this.#onPointer(event));
    rows.addEventListener("keydown", (event) => this.#onKey(event));
    element.addEventListener("toggle", () => {
      this.#draw();
      // On a small screen the panel scrolls. Only it does, so that the side in view stays the same.
      if (element.open) element.parentElement.scrollTop = element.parentElement.scrollHeight;
    });
    const resizes = new ResizeObserver(() => this.#draw());
    for (const each of [this.#find(".axis"), element.closest(".pane")]) resizes.observe(each);
    // A listener on matchMedia would keep a closed pane alive. The style sheet makes a new theme a transition instead.
    element.addEventListener("transitionend", () => this.#draw());
  }

  /** `absence` is the text to show if there is no listing. */
  show(listing, absence) {
    if (listing && listing === this.#listing) return;
    this.#listing = listing;
    this.#find(".spread").textContent = listing ? summarize(listing) : absence;
    this.#find(".chart").hidden = !listing;
    this.#draw();
  }

  #find(selector) {
    return this.#element.querySelector(selector);
  }

  get #height() {
    return this.#listing.layers * this.#layerHeight;
  }

  #top({ layer, head }) {
    return layer * this.#layerHeight + head * this.#rowHeight;
  }

  #draw() {
    if (!this.#listing || !this.#element.open) return;
    this.#drawLayerLabels(this.#fit());
    this.#drawPositions();
    this.#drawEntries();
    this.#choose(this.#chosen);
  }

  /** Chooses the rows' height, and returns the map's in CSS pixels. */
  #fit() {
    const { layers, kv_heads } = this.#listing;
    const rows = this.#find(".rows");
    const room = Math.floor(parseFloat(getComputedStyle(rows).maxHeight));
    const height = Math.min(room, layers * (kv_heads * THICKEST_ROW + WIDEST_GAP)) || 1;
    const gap = clamp(Math.floor(height / layers / kv_heads / 2), 1, WIDEST_GAP);
    this.#rowHeight = Math.max(1, Math.floor((height / layers - gap) / kv_heads));
    this.#layerHeight = kv_heads * this.#rowHeight + gap;
    rows.style.height = `${height}px`;
    // With more lines than pixels, blending them shows every head, where picking some would not.
    rows.classList.toggle("blended", this.#height > height);
    return height;
  }

  #drawLayerLabels(height) {
    const { layers } = this.#listing;
    const labels = [];
    const step = Math.ceil((LABEL_HEIGHT * layers) / height);
    for (let layer = 0; layer + step <= layers; layer += step) {
      const label = document.createElement("span");
      label.textContent = layer;
      label.style.top = percent(layer / layers);
      labels.push(label);
    }
    this.#find(".layers").replaceChildren(...labels);
  }

  #drawPositions() {
    const { heads, position } = this.#listing;
    const canvas = this.#find(".positions");
    // A stream with fewer positions than pixels gets a column for each position, and CSS stretches the canvas.
    const columns = Math.max(1, Math.min(position, canvas.clientWidth));
    paint(canvas, columns, this.#height, (context) => {
      for (const head of heads) {
        const line = context.createImageData(columns, 1);
        coverage(head.kept, position, columns).forEach((share, column) => {
          if (share) line.data[4 * column + 3] = 255 * (FAINTEST + (1 - FAINTEST) * share);
        });
        for (let y = 0; y < this.#rowHeight; y++) context.putImageData(line, 0, this.#top(head) + y);
      }
    });
    canvas.ariaLabel = `The positions that each of ${count(heads.length)} heads holds. ${summarize(this.#listing)}.`;
    this.#find(".end").textContent = count(position);
  }

  #drawEntries() {
    const { heads } = this.#listing;
    const canvas = this.#find(".entries");
    const most = Math.max(...heads.map(({ entries }) => entries));
    const width = canvas.clientWidth || 1;
    paint(canvas, width, this.#height, (context) => {
      for (const head of heads) context.fillRect(0, this.#top(head), (width * head.entries) / most, this.#rowHeight);
    });
    this.#find(".most").textContent = count(most);
  }

  #choose(index) {
    const { heads } = this.#listing;
    this.#chosen = clamp(index, 0, heads.length - 1);
    const chosen = heads[this.#chosen];
    const [top, height] = [this.#top(chosen), this.#rowHeight].map((lines) => percent(lines / this.#height));
    Object.assign(this.#find(".cursor").style, { top, height });
    this.#find(".readout").textContent = `Layer ${chosen.layer}, head ${chosen.head}: ${count(chosen.entries)} entries`;
  }

  #onPointer({ clientY }) {
    const { kv_heads } = this.#listing;
    const { top, height } = this.#find(".positions").getBoundingClientRect();
    const y = ((clientY - top) / height) * this.#height;
    const head = Math.min(kv_heads - 1, Math.floor((y % this.#layerHeight) / this.#rowHeight));
    this.#choose(Math.floor(y / this.#layerHeight) * kv_heads + head);
  }

  #onKey(event) {
    const { kv_heads } = this.#listing;
    const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -kv_heads, PageDown: kv_heads, Home: -Infinity, End: Infinity };
    if (!(event.key in steps)) return;
    event.preventDefault();
    this.#choose(this.#chosen + steps[event.key]);
  }
}
