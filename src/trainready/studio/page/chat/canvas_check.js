// Checks that this browser enforces the canvas's Connection-Allowlist header, which alone blocks
// WebRTC and connection hints. A browser may ignore the header, and a proxy may drop it.

const WEBRTC_TIMEOUT_MILLISECONDS = 5000;

const succeeds = (promise) =>
  promise.then(
    () => true,
    () => false,
  );

/** The same request must fail in the frame and succeed outside it, or studio may just be down. */
async function blocksRequests(frameWindow) {
  const url = new URL("icon.svg", location.href);
  return !(await succeeds(frameWindow.fetch(url))) && succeeds(fetch(url));
}

/** A blocked connection fails at once. This one may use only relays and has none, so sends nothing. */
async function blocksWebRtc({ RTCPeerConnection }) {
  if (!RTCPeerConnection) return true;
  const connection = new RTCPeerConnection({ iceTransportPolicy: "relay" });
  const changed = new Promise((resolve) => {
    connection.oniceconnectionstatechange = resolve;
    setTimeout(resolve, WEBRTC_TIMEOUT_MILLISECONDS);
  });
  connection.createDataChannel("");
  await connection.setLocalDescription();
  await changed;
  const hasFailed = connection.iceConnectionState === "failed";
  connection.close();
  return hasFailed;
}

/** Returns true only if both were seen to be blocked. */
export async function enforcesAllowlist() {
  const frame = document.createElement("iframe");
  await new Promise((onload) => {
    Object.assign(frame, { src: "chat/canvas-check.html", hidden: true, onload });
    document.body.append(frame);
  });
  try {
    return (await blocksRequests(frame.contentWindow)) && (await blocksWebRtc(frame.contentWindow));
  } catch {
    return false; // the frame has not loaded
  } finally {
    frame.remove();
  }
}
