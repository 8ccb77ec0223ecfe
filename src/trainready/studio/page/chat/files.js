// Reads a file that the user attaches. A picture is turned upright, and shrunk to fit one request.

import { StudioError } from "../lib/api.js";

const MAX_TEXT_BYTES = 512 * 2 ** 10;
const MAX_PICTURE_BYTES = 64 * 2 ** 20;
const MAX_SIDE_PIXELS = 2048;
const MAX_ENCODED_LENGTH = 1_000_000; // the server takes 1 MiB at a time
const JPEG_QUALITY = 0.92;
const SHRINK_FACTOR = 0.8;

const refusal = (file, reason, hint) =>
  new StudioError({ message: `\`${file.name}\` ${reason}`, hint });

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(refusal(file, "cannot be read", "choose a file, not a folder"));
    reader.readAsDataURL(file);
  });
}

function drawn(bitmap, scale) {
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(Math.round(bitmap.width * scale), 1);
  canvas.height = Math.max(Math.round(bitmap.height * scale), 1);
  const context = canvas.getContext("2d");
  context.fillStyle = "white"; // or transparent parts would turn black
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas;
}

/** Encodes a picture without loss if that fits, since small print suffers from JPEG. */
function encodePicture(bitmap) {
  let scale = Math.min(MAX_SIDE_PIXELS / Math.max(bitmap.width, bitmap.height), 1);
  let url = drawn(bitmap, scale).toDataURL("image/png");
  while (url.length > MAX_ENCODED_LENGTH) {
    url = drawn(bitmap, scale).toDataURL("image/jpeg", JPEG_QUALITY);
    scale *= SHRINK_FACTOR;
  }
  return url;
}

async function preparedDataUrl(file) {
  const isNamedPicture = file.type.startsWith("image/") && file.type !== "image/svg+xml";
  const mayBePicture = file.size <= MAX_PICTURE_BYTES;
  const bitmap = mayBePicture && (await createImageBitmap(file).catch(() => null));
  if (bitmap) return encodePicture(bitmap);
  if (isNamedPicture) {
    const reason = mayBePicture
      ? "is damaged, or in a format that this browser cannot read"
      : "is larger than 64 MiB";
    throw refusal(file, reason, "save it again as PNG or JPEG");
  }
  if (file.size > MAX_TEXT_BYTES) {
    const hint = "attach a picture, or a text file of at most 512 KiB";
    throw refusal(file, "is not a picture, and too large for a text file", hint);
  }
  return dataUrlOf(file);
}

/** Returns the content to store for a picture or a text file, in base64. */
export async function attachmentContent(file) {
  const url = await preparedDataUrl(file);
  return url.split(";base64,")[1] ?? "";
}
