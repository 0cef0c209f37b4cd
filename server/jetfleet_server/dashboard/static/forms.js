// Shows each form's command, sends a form once and with progress, and keeps what was typed when it is refused.
"use strict";

const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

function wordsOf(control) {
  const { flag, list } = control.dataset;
  if (control.type === "checkbox") return control.checked ? [flag] : [];
  let values = (list === undefined ? [control.value] : control.value.split(",")).map((value) => value.trim());
  if (control.type === "file") {
    const names = [...control.files].map((file) => file.webkitRelativePath.split("/")[0] || file.name);
    const model = names.find((name) => name.endsWith(".onnx"));
    values = [model ?? (new Set(names).size > 1 ? "FOLDER" : names[0] ?? "")];
  }
  return values.filter((value) => value && value !== "*").flatMap((value) => (flag ? [flag, quoted(value)] : [quoted(value)]));
}

function showCommand(form) {
  const words = [...form.querySelectorAll("[data-flag]")].flatMap(wordsOf);
  form.querySelector(".cli").textContent = [form.dataset.command, ...words].join(" ") + (form.dataset.after ?? "");
}

function prepare(root) {
  root.querySelectorAll("form[data-command]").forEach(showCommand);
  for (const zone of root.querySelectorAll("input[name=zone]")) zone.value = Intl.DateTimeFormat().resolvedOptions().timeZone;
}

function refuse(form, refusal) {
  (form.querySelector("[popover]") ?? form).append(refusal);
  refusal.scrollIntoView({ block: "nearest" });
}

function showProgress(form, request) {
  const status = form.querySelector(".progress");
  if (!status) return;
  const show = (text, done, total) => {
    status.hidden = false;
    status.querySelector("span").textContent = text;
    const bar = status.querySelector("progress");
    if (total) Object.assign(bar, { max: total, value: done });
    else bar.removeAttribute("value");
  };
  const followScoring = async () => {
    const { done, total } = await fetch("/push/progress").then((answer) => answer.json()).catch(() => ({}));
    if (request.readyState === XMLHttpRequest.DONE) return;
    show(total ? "Scoring on the test set" : "The server is reading and running the model", done, total);
    setTimeout(followScoring, 400);
  };
  show("Uploading");
  request.upload.onprogress = (event) => show("Uploading", event.loaded, event.total);
  request.upload.onload = followScoring;
  request.addEventListener("loadend", () => (status.hidden = true));
}

function send(form) {
  const request = new XMLHttpRequest();
  const target = document.getElementById(form.dataset.into);
  form.setAttribute("aria-busy", "true");
  form.querySelector(".refusal")?.remove();
  target?.replaceChildren();
  request.open("POST", form.action);
  request.setRequestHeader("jetfleet-script", "1");
  showProgress(form, request);
  request.onloadend = () => {
    if (request.status === 204) return location.assign(request.getResponseHeader("location"));
    form.removeAttribute("aria-busy");
    const page = parse(request.responseText);
    if (request.status === 200 && target) {
      target.replaceChildren(...page.getElementById(target.id).childNodes);
      localise(target);
      return target.scrollIntoView({ block: "nearest" });
    }
    const text = "The server did not answer. Look whether this took effect before you try again.";
    const silent = Object.assign(document.createElement("p"), { className: "banner error refusal", role: "alert", textContent: text });
    refuse(form, page.querySelector(".refusal") ?? silent);
  };
  const values = new FormData(form);
  request.send(form.enctype === "multipart/form-data" ? values : new URLSearchParams(values));
}

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.method !== "post" || form.dataset.command === undefined) return;
  event.preventDefault();
  if (!form.hasAttribute("aria-busy")) send(form);
});

document.addEventListener("input", ({ target: { form } }) => {
  if (form?.dataset.command === undefined) return;
  showCommand(form);
  if (form.dataset.into === "preview") document.getElementById("preview").replaceChildren(); // it is of other settings
});

document.addEventListener("placed", (event) => prepare(event.target));
addEventListener("pageshow", () => document.querySelectorAll("[aria-busy]").forEach((form) => form.removeAttribute("aria-busy")));
prepare(document);
