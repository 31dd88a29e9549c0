import { Refused, Unauthorized, get, hasKey, setKey } from "./api.js";
import { drawChart } from "./chart.js";
import { byId } from "./dom.js";
import { followRequest, ownRequestId } from "./prompt.js";
import { drawSummary } from "./summary.js";
import { drawTimeline } from "./timeline.js";
import { drawWorkers } from "./workers.js";

const INTERVAL_MS = 1000;
const main = document.querySelector("main");

let activity = null;
let isPaused = false;
let timer = 0;
let latestPoll = 0;

function draw() {
  if (!activity || main.hidden) return;
  drawSummary(activity);
  drawWorkers(activity);
  drawTimeline(activity, ownRequestId());
  followRequest(activity);
  drawChart(byId("first-token"), activity, "first_token");
  drawChart(byId("gap"), activity, "gap");
}

function setConnection(state, text) {
  byId("connection").dataset.state = state;
  byId("connection").textContent = text;
  byId("forget-key").hidden = !hasKey();
  main.classList.toggle("stale", state === "lost");
}

function askForKey(problem) {
  setKey("");
  activity = null;
  main.hidden = true;
  document.title = "Baton";
  byId("model").textContent = "";
  byId("key-error").textContent = problem;
  byId("key-form").hidden = false;
  byId("key").focus();
  setConnection("locked", "Locked");
}

async function poll() {
  clearTimeout(timer);
  const thisPoll = ++latestPoll;
  if (isPaused) return setConnection("paused", "Paused");
  if (document.hidden) return;
  // A router that has been away may serve another model.
  const needsModel = byId("connection").dataset.state !== "live";
  const reply = await Promise.all([get("v1/cluster/activity"), needsModel && get("v1/models")]).catch((error) => error);
  if (thisPoll !== latestPoll) return;
  if (reply instanceof Unauthorized) return askForKey(hasKey() ? "That key was not accepted." : "");
  timer = setTimeout(poll, INTERVAL_MS);
  if (reply instanceof Error) return setConnection("lost", reply instanceof Refused ? reply.message : "No answer, retrying");
  activity = reply[0];
  if (needsModel) byId("model").textContent = reply[1].data[0].id;
  byId("key-form").hidden = true;
  main.hidden = false;
  setConnection("live", "Live");
  draw();
}

function setPaused(value) {
  isPaused = value;
  byId("pause").setAttribute("aria-pressed", value);
  byId("pause").textContent = value ? "Resume" : "Pause";
  poll();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  // `fetch` throws on a header with other characters, which would look like a router that is away.
  if (!/^[!-~]+$/.test(key)) return askForKey("A key is printable ASCII without spaces.");
  setKey(key);
  setPaused(false);
});
byId("forget-key").addEventListener("click", () => {
  setKey("");
  location.reload();
});
byId("pause").addEventListener("click", () => setPaused(!isPaused));
byId("align").addEventListener("change", draw);
document.addEventListener("visibilitychange", poll);
addEventListener("resize", draw);
poll();
