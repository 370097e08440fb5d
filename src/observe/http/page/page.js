// Fetches and renders status.json once per second. Its values are inserted only as text nodes, never as markup.

/**
 * @typedef {{ time: number, lag: number | null, changes: number, writes: number, warmed: number }} Point
 * @typedef {{ mapping: string, output: string, state: string, reason: string | null, changes_in: number,
 *   writes_out: number, rows_warmed: number, estimated_rows: number | null, dead_letters: number,
 *   last_run: string | null, next_run: string | null, audit: Audit | null }} Output
 * @typedef {{ mismatches: number, completed: string | null, next_pass: string | null }} Audit
 * @typedef {{ name: string, role: string, position: string | null, stalls: string[], retrying: string[],
 *   retries: number, outputs: Output[], history: Point[] }} Lane
 * @typedef {{ version: string, name: string | null, started: string, mapping_faults: string[],
 *   targets: Lane[] }} Status
 * @typedef {{ label: string, color: string, points: [time: number, value: number][] }} Series
 */

/** @type {Record<string, string>} */
const STATE_COLORS = {
  leader: 'success',
  standby: 'blue',
  stalled: 'error',
  live: 'success',
  warming: 'violet',
  stopped: 'error',
};
const COLUMNS = ['Mapping', 'Output', 'State', 'Rows warmed', 'Changes in', 'Writes out', 'Dead letters'];
const compactFormat = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });

/** @type {(tag: string, className: string, ...children: (Node | string)[]) => HTMLElement} */
function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** @type {(tag: string, attributes: Record<string, string>) => SVGElement} */
function createSvgElement(tag, attributes) {
  const node = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** @type {(id: string) => HTMLElement} */
const getElement = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @type {(state: string) => HTMLElement} */
const createBadge = (state) => createElement('span', `badge ${STATE_COLORS[state] ?? ''}`, state);
/** @type {(color: string, text: string) => HTMLElement} */
const createNotice = (color, text) => createElement('p', `note ${color}`, text);
/** @type {(rate: number) => string} */
const formatRate = (rate) => `${compactFormat.format(Math.round(rate))}/s`;
/** @type {(time: string) => string} */
const formatTimestamp = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'medium' });

/** @type {(seconds: number) => string} */
function formatDuration(seconds) {
  const [unitSeconds, unit] = seconds >= 7200 ? [3600, 'h'] : seconds >= 120 ? [60, 'min'] : [1, 's'];
  return `${Number((seconds / unitSeconds).toFixed(1))} ${unit}`;
}

/** Returns the smallest number in the series 1, 2, 5, 10, 20, ... that is at least `value`.
 * @type {(value: number) => number} */
function roundUpAxisLimit(value) {
  const power = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return power * ([1, 2, 5].find((step) => step * power >= value) ?? 10);
}

/** @type {(title: string, seriesList: Series[], formatValue: (value: number) => string) => HTMLElement} */
function renderChart(title, seriesList, formatValue) {
  const timestamps = seriesList[0].points.map(([time]) => time);
  const endTime = timestamps.at(-1) ?? 0;
  const windowSeconds = Math.min(300, Math.max(60, 60 * Math.ceil((endTime - (timestamps[0] ?? 0)) / 60)));
  const maxValue = roundUpAxisLimit(Math.max(...seriesList.flatMap(({ points }) => points.map(([, value]) => value))));
  const svg = createSvgElement('svg', {
    viewBox: '0 0 100 100',
    preserveAspectRatio: 'none',
    role: 'img',
    'aria-label': title,
  });
  svg.append(createSvgElement('path', { class: 'grid', d: 'M0,0H100M0,50H100M0,100H100' }));
  const caption = createElement('figcaption', '');
  for (const { label, color, points } of seriesList) {
    caption.append(
      createElement('span', color, createElement('b', '', formatValue(points.at(-1)?.[1] ?? 0)), ` ${label}`),
    );
    const visiblePoints = points.filter(([time]) => endTime - time <= windowSeconds);
    const vertices = visiblePoints.map(([time, value]) => [
      100 - (100 * (endTime - time)) / windowSeconds,
      100 - (100 * value) / maxValue,
    ]);
    if (vertices.length < 2) continue;
    const pathData = `M${vertices.join('L')}`;
    svg.append(createSvgElement('path', { class: `area ${color}`, d: `${pathData}V100H${vertices[0][0]}Z` }));
    svg.append(createSvgElement('path', { class: `line ${color}`, d: pathData }));
  }
  /** @type {(...labels: string[]) => HTMLElement} */
  const createAxis = (...labels) =>
    createElement('div', 'axis', ...labels.map((label) => createElement('span', '', label)));
  return createElement(
    'figure',
    '',
    caption,
    createElement(
      'div',
      '',
      createAxis(formatValue(maxValue)),
      svg,
      createAxis(`${windowSeconds / 60} min ago`, 'now'),
    ),
  );
}

/** @type {(history: Point[]) => HTMLElement} */
function renderCharts(history) {
  /** @type {(label: string, color: string, counter: 'changes' | 'writes' | 'warmed') => Series} */
  const buildRateSeries = (label, color, counter) => ({
    label,
    color,
    points: history.slice(1).map((point, index) => {
      const previous = history[index];
      return [point.time, Math.max(0, point[counter] - previous[counter]) / Math.max(1, point.time - previous.time)];
    }),
  });
  /** @type {Series} */
  const lagSeries = { label: 'lag', color: 'warn', points: history.map((point) => [point.time, point.lag ?? 0]) };
  const rates = [buildRateSeries('changes in', 'blue', 'changes'), buildRateSeries('writes out', 'teal', 'writes')];
  const container = createElement(
    'div',
    'charts',
    renderChart('Lag', [lagSeries], formatDuration),
    renderChart('Throughput', rates, formatRate),
  );
  // Warms have a separate chart, because their rate would dominate the scale of the other series.
  const warmSeries = buildRateSeries('rows warmed', 'violet', 'warmed');
  if (warmSeries.points.some(([, rows]) => rows > 0)) container.append(renderChart('Warm', [warmSeries], formatRate));
  return container;
}

/** @type {(audit: Audit) => string} */
function describeAudit({ mismatches, completed, next_pass: nextPass }) {
  const parts = [completed ? `audited ${formatTimestamp(completed)}` : 'not audited yet'];
  if (nextPass === null) parts.push('a pass is in progress');
  if (mismatches > 0) parts.push(`${mismatches.toLocaleString()} repaired`);
  return parts.join(' · ');
}

/** @type {(output: Output) => HTMLElement} */
function renderOutputRow(output) {
  const state = createElement('td', '', createBadge(output.state));
  if (output.estimated_rows !== null) {
    const progressBar = state.appendChild(document.createElement('progress'));
    progressBar.value = Math.min(0.99, output.rows_warmed / output.estimated_rows);
    progressBar.title = `of about ${output.estimated_rows.toLocaleString()} rows`;
  }
  if (output.last_run) state.append(createElement('div', 'secondary', `last run ${formatTimestamp(output.last_run)}`));
  if (output.next_run) state.append(createElement('div', 'secondary', `next run ${formatTimestamp(output.next_run)}`));
  if (output.audit) state.append(createElement('div', 'secondary', describeAudit(output.audit)));
  const countCells = [output.rows_warmed, output.changes_in, output.writes_out, output.dead_letters].map(
    (count, index) => {
      const cell = createElement('td', index === 3 && count > 0 ? 'error' : '', count.toLocaleString());
      cell.dataset.label = COLUMNS[index + 3];
      return cell;
    },
  );
  const nameCells = [
    createElement('td', '', output.mapping),
    createElement('td', '', createElement('code', '', output.output)),
  ];
  return createElement('tr', '', ...nameCells, state, ...countCells);
}

/** @type {(lane: Lane) => HTMLElement} */
function renderLaneCard(lane) {
  const retries = `${lane.retries.toLocaleString()} ${lane.retries === 1 ? 'retry' : 'retries'}`;
  const details = createElement('span', 'secondary', lane.position ? `${lane.position} · ${retries}` : retries);
  const badges = [lane.role, ...(lane.stalls.length > 0 ? ['stalled'] : [])].map(createBadge);
  const stoppedOutputs = lane.outputs.filter((output) => output.state === 'stopped');
  const section = createElement(
    'section',
    '',
    createElement('header', '', createElement('h2', '', lane.name), ...badges, details),
    ...lane.stalls.map((stall) => createNotice('error', stall)),
    ...lane.retrying.map((error) => createNotice('warn', error)),
    ...stoppedOutputs.map((output) => createNotice('error', `${output.output} is stopped: ${output.reason}`)),
  );
  if (lane.role === 'leader') {
    const head = createElement(
      'thead',
      '',
      createElement('tr', '', ...COLUMNS.map((column) => createElement('th', '', column))),
    );
    section.append(
      renderCharts(lane.history),
      createElement('table', '', head, createElement('tbody', '', ...lane.outputs.map(renderOutputRow))),
    );
  } else {
    const standbyMessage = 'Another process runs this lane. This one takes over if that one stops.';
    section.append(createElement('p', 'secondary', lane.role === 'standby' ? standbyMessage : 'Reading the lease.'));
  }
  return section;
}

/** Returns the label and color of the most severe condition in `status`.
 * @type {(status: Status) => [text: string, color: string]} */
function summarizeHealth({ targets, mapping_faults: mappingErrors }) {
  const outputs = targets.flatMap((lane) => lane.outputs);
  if (targets.some((lane) => lane.stalls.length > 0)) return ['Stalled', 'error'];
  if (outputs.some((output) => output.state === 'stopped')) return ['An output is stopped', 'error'];
  if (mappingErrors.length > 0) return ['Reload failed', 'warn'];
  if (outputs.some((output) => output.dead_letters > 0)) return ['Dead letters', 'warn'];
  if (targets.length === 0 || targets.some((lane) => lane.role === 'starting')) return ['Starting', ''];
  if (targets.every((lane) => lane.role === 'standby')) return ['Standing by', 'blue'];
  return outputs.some((output) => output.state === 'warming') ? ['Warming', 'violet'] : ['Healthy', 'success'];
}

/** @type {(text: string, color: string) => void} */
function showHealth(text, color) {
  const node = getElement('verdict');
  if (node.textContent !== text) node.textContent = text;
  node.className = `badge ${color}`;
  document.title = `${text} · replicate`;
}

/** @type {(status: Status) => void} */
function renderStatus(status) {
  showHealth(...summarizeHealth(status));
  // Rendering would clear the text selection of a user who is copying an error message.
  if (getSelection()?.isCollapsed === false) return;
  getElement('name').textContent = status.name;
  getElement('about').textContent = `Version ${status.version}, running since ${formatTimestamp(status.started)}`;
  const errorNotices = status.mapping_faults.map((error) =>
    createNotice('warn', `Reload failed; the last valid mappings remain active: ${error}`),
  );
  getElement('notices').replaceChildren(...errorNotices);
  getElement('lanes').replaceChildren(...status.targets.map(renderLaneCard));
  getElement('lanes').className = '';
}

async function refreshStatus() {
  try {
    const response = await fetch('status.json', { signal: AbortSignal.timeout(5000) });
    /** @type {unknown} */
    const status = await response.json();
    renderStatus(/** @type {Status} */ (status));
  } catch {
    showHealth('No response from the service', 'error');
    getElement('lanes').className = 'stale';
  }
  setTimeout(() => void refreshStatus(), 1000);
}

void refreshStatus();
