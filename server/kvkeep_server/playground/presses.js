// Decides which presses of a button count.

const DOUBLE_TAP_MS = 300;
const DOUBLE_TAP_PIXELS = 10;

/** A press does nothing if the button's label changes while it is held, as when Stop becomes Send. */
export function onPress(button, action) {
  let pressedLabel;
  const press = () => (pressedLabel = button.textContent);
  button.addEventListener("pointerdown", press);
  button.addEventListener("keydown", (event) => event.repeat || press());
  button.addEventListener("blur", () => (pressedLabel = undefined));
  button.addEventListener("click", () => {
    // A screen reader may click without a press.
    const hasChanged = (pressedLabel ?? button.textContent) !== button.textContent;
    pressedLabel = undefined;
    if (!hasChanged && button.ariaDisabled !== "true") action();
  });
}

/**
 * A press often changes what its button does, as Send becomes Stop, or which button is under the pointer.
 * So the second click of a double click does nothing, and nor does an Enter key that is held down.
 */
export function ignoreRepeatedPresses() {
  let lastClick;
  const onClick = (click) => {
    // `detail` counts a mouse's clicks in a row, and is 0 for a key. Not every browser counts taps.
    if (click.detail > 1 || (click.detail && lastClick && isDoubleTap(lastClick, click))) cancelOnButton(click);
    lastClick = click;
  };
  addEventListener("click", onClick, { capture: true });
  addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && cancelOnButton(event));
}

function isDoubleTap(first, second) {
  const distance = Math.hypot(second.x - first.x, second.y - first.y);
  return second.timeStamp - first.timeStamp < DOUBLE_TAP_MS && distance < DOUBLE_TAP_PIXELS;
}

function cancelOnButton(event) {
  if (!event.target.closest("button")) return;
  event.preventDefault();
  event.stopPropagation();
}
