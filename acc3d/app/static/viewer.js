// A WebGL 2 viewer of one textured mesh. It draws only after a change.

const VERTEX_SHADER = `#version 300 es
layout(location = 0) in vec3 position;
layout(location = 1) in vec3 normal;
layout(location = 2) in vec4 tangent;
layout(location = 3) in vec2 uv;
uniform mat3 rotation;
uniform vec4 boundingSphere;
uniform vec2 scale;
out vec3 viewNormal;
out vec4 viewTangent;
out vec2 textureCoordinate;
const float CAMERA_DISTANCE = 5.0; // in radii of the bounding sphere
void main() {
  vec3 point = rotation * (position - boundingSphere.xyz) / boundingSphere.w;
  gl_Position = vec4(point.xy * scale, -0.5 * point.z, 1.0 - point.z / CAMERA_DISTANCE);
  viewNormal = rotation * normal;
  viewTangent = vec4(rotation * tangent.xyz, tangent.w);
  textureCoordinate = uv;
}`;

const FRAGMENT_SHADER = `#version 300 es
precision highp float;
in vec3 viewNormal;
in vec4 viewTangent;
in vec2 textureCoordinate;
uniform sampler2D colorTexture, normalTexture;
uniform vec3 solidColor;
uniform bool isTextured, hasNormalMap;
out vec4 fragmentColor;
void main() {
  vec3 normal = normalize(viewNormal);
  if (isTextured && hasNormalMap) {
    vec3 detail = texture(normalTexture, textureCoordinate).xyz * 2.0 - 1.0;
    normal = normalize(mat3(viewTangent.xyz, cross(normal, viewTangent.xyz) * viewTangent.w, normal) * detail);
  }
  float diffuse = max(dot(normal, normalize(vec3(-0.4, 0.6, 0.7))), 0.0);
  vec3 albedo = isTextured ? texture(colorTexture, textureCoordinate).rgb : solidColor;
  float ambient = isTextured ? 0.45 : 0.16;
  float light = ambient + 0.08 * normal.y + (1.0 - ambient) * diffuse;
  fragmentColor = vec4(albedo * pow(light, 1.0 / 2.2), 1.0);
}`;

const COMPONENT_COUNTS = [3, 3, 4, 2]; // by attribute location
const [SURFACE_COLOR, EDGE_COLOR] = [[0.78, 0.8, 0.86], [0.14, 0.17, 0.3]];
const RADIANS_PER_PIXEL = 0.01;
const KEY_ROTATIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_ZOOM_FACTORS = { "+": 1.25, "=": 1.25, "-": 0.8 };

const clamp = (value, minimum, maximum) => Math.min(maximum, Math.max(minimum, value));

/** Return the three edges of each triangle in `indices`, as pairs of vertex indices. */
function listEdges(indices) {
  return Uint32Array.from({ length: 2 * indices.length }, (_, index) => {
    const corner = index >> 1;
    return indices[corner - (corner % 3) + ((corner + (index & 1)) % 3)];
  });
}

export class MeshViewer {
  #canvas; #gl; #program; #model; #level;
  #shading = "texture";
  #yaw = -0.5;
  #pitch = 0.25;
  #zoom = 1;
  #isDrawRequested = false;

  /** Return a viewer on `canvas`, or null if the browser has no WebGL 2. */
  static create(canvas) {
    const gl = canvas.getContext("webgl2");
    return gl && new MeshViewer(canvas, gl);
  }

  constructor(canvas, gl) {
    [this.#canvas, this.#gl] = [canvas, gl];
    this.#createResources();
    new ResizeObserver(() => this.#requestDraw()).observe(canvas);
    canvas.addEventListener("webglcontextlost", (event) => event.preventDefault()); // which allows its restoration
    canvas.addEventListener("webglcontextrestored", () => {
      this.#createResources();
      this.setModel(this.#model);
    });
    this.#listenToInput();
  }

  /** Show `model`, a result of `parseGlb`. The camera stays, so that versions can be compared. */
  setModel(model) {
    const gl = this.#gl;
    this.#model = model;
    [model.color, model.normal ?? model.color].forEach((image, unit) => {
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, gl.RGBA, gl.UNSIGNED_BYTE, image);
      gl.generateMipmap(gl.TEXTURE_2D);
    });
    const center = model.bounds.min.map((minimum, axis) => (minimum + model.bounds.max[axis]) / 2);
    const [positions] = model.levels[0].attributes;
    let radius = 0;
    for (let index = 0; index < positions.length; index += 3) {
      radius = Math.max(radius, Math.hypot(...center.map((value, axis) => positions[index + axis] - value)));
    }
    gl.uniform4f(this.#getUniform("boundingSphere"), ...center, radius);
    gl.uniform1i(this.#getUniform("hasNormalMap"), Boolean(model.normal));
    this.setLevel(0);
  }

  setLevel(levelIndex) {
    const gl = this.#gl;
    this.#level = this.#model.levels[levelIndex];
    this.#level.attributes.forEach((values, location) => {
      gl.bindBuffer(gl.ARRAY_BUFFER, gl.getVertexAttrib(location, gl.VERTEX_ATTRIB_ARRAY_BUFFER_BINDING));
      gl.bufferData(gl.ARRAY_BUFFER, values, gl.STATIC_DRAW);
    });
    const { indices } = this.#level; // the buffer has the triangles, and then their edges
    gl.bufferData(gl.ELEMENT_ARRAY_BUFFER, 3 * indices.byteLength, gl.STATIC_DRAW);
    gl.bufferSubData(gl.ELEMENT_ARRAY_BUFFER, 0, indices);
    gl.bufferSubData(gl.ELEMENT_ARRAY_BUFFER, indices.byteLength, listEdges(indices));
    this.#requestDraw();
  }

  /** `shading` is "texture", "solid" or "wireframe". */
  setShading(shading) {
    this.#shading = shading;
    this.#requestDraw();
  }

  zoomBy(factor) {
    this.#zoom = clamp(this.#zoom * factor, 0.4, 8);
    this.#requestDraw();
  }

  #rotateBy(deltaYaw, deltaPitch) {
    this.#yaw += deltaYaw;
    this.#pitch = clamp(this.#pitch + deltaPitch, -Math.PI / 2, Math.PI / 2);
    this.#requestDraw();
  }

  #listenToInput() {
    const canvas = this.#canvas;
    let previousEvent = null;
    canvas.addEventListener("pointerdown", (event) => {
      canvas.setPointerCapture(event.pointerId);
      if (event.isPrimary) previousEvent = event;
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!event.isPrimary || !canvas.hasPointerCapture(event.pointerId)) return;
      const [deltaX, deltaY] = [event.clientX - previousEvent.clientX, event.clientY - previousEvent.clientY];
      this.#rotateBy(deltaX * RADIANS_PER_PIXEL, deltaY * RADIANS_PER_PIXEL);
      previousEvent = event;
    });
    canvas.addEventListener("wheel", (event) => {
      if (document.activeElement !== canvas && !event.ctrlKey) return; // until it is clicked, the page scrolls
      event.preventDefault();
      this.zoomBy(Math.exp(-0.002 * event.deltaY));
    }, { passive: false });
    canvas.addEventListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key in KEY_ROTATIONS) this.#rotateBy(...KEY_ROTATIONS[event.key].map((sign) => (sign * Math.PI) / 12));
      else if (event.key in KEY_ZOOM_FACTORS) this.zoomBy(KEY_ZOOM_FACTORS[event.key]);
      else return;
      event.preventDefault();
    });
  }

  #createResources() {
    const gl = this.#gl;
    this.#program = gl.createProgram();
    for (const [type, source] of [[gl.VERTEX_SHADER, VERTEX_SHADER], [gl.FRAGMENT_SHADER, FRAGMENT_SHADER]]) {
      const shader = gl.createShader(type);
      gl.shaderSource(shader, source);
      gl.compileShader(shader);
      gl.attachShader(this.#program, shader);
    }
    gl.linkProgram(this.#program);
    gl.useProgram(this.#program);
    COMPONENT_COUNTS.forEach((componentCount, location) => {
      gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
      gl.vertexAttribPointer(location, componentCount, gl.FLOAT, false, 0, 0);
      gl.enableVertexAttribArray(location);
    });
    gl.bindBuffer(gl.ELEMENT_ARRAY_BUFFER, gl.createBuffer());
    ["colorTexture", "normalTexture"].forEach((name, unit) => {
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.bindTexture(gl.TEXTURE_2D, gl.createTexture());
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MIN_FILTER, gl.LINEAR_MIPMAP_LINEAR);
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_MAX_LEVEL, 2); // coarser levels would mix the atlas's charts
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_S, gl.CLAMP_TO_EDGE);
      gl.texParameteri(gl.TEXTURE_2D, gl.TEXTURE_WRAP_T, gl.CLAMP_TO_EDGE);
      gl.uniform1i(this.#getUniform(name), unit);
    });
    for (const capability of [gl.DEPTH_TEST, gl.CULL_FACE, gl.POLYGON_OFFSET_FILL]) gl.enable(capability);
    gl.polygonOffset(1, 1); // so that edges are in front of their triangles
  }

  #getUniform(name) {
    return this.#gl.getUniformLocation(this.#program, name);
  }

  #requestDraw() {
    if (this.#isDrawRequested) return;
    this.#isDrawRequested = true;
    requestAnimationFrame(() => {
      this.#isDrawRequested = false;
      if (this.#level && this.#canvas.clientWidth) this.#drawMesh();
    });
  }

  #drawMesh() {
    const [gl, canvas, { indices }] = [this.#gl, this.#canvas, this.#level];
    const width = Math.round(canvas.clientWidth * devicePixelRatio);
    const height = Math.round(canvas.clientHeight * devicePixelRatio);
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    gl.viewport(0, 0, width, height);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    const [sinYaw, cosYaw] = [Math.sin(this.#yaw), Math.cos(this.#yaw)];
    const [sinPitch, cosPitch] = [Math.sin(this.#pitch), Math.cos(this.#pitch)];
    const rows = [
      [cosYaw, 0, sinYaw],
      [sinPitch * sinYaw, cosPitch, -sinPitch * cosYaw],
      [-cosPitch * sinYaw, sinPitch, cosPitch * cosYaw],
    ];
    const diameter = 0.92 * this.#zoom * Math.min(width, height);
    gl.uniformMatrix3fv(this.#getUniform("rotation"), true, rows.flat());
    gl.uniform2f(this.#getUniform("scale"), diameter / width, diameter / height);
    gl.uniform1i(this.#getUniform("isTextured"), this.#shading === "texture");
    gl.uniform3fv(this.#getUniform("solidColor"), SURFACE_COLOR);
    gl.drawElements(gl.TRIANGLES, indices.length, gl.UNSIGNED_INT, 0);
    if (this.#shading !== "wireframe") return;
    gl.uniform3fv(this.#getUniform("solidColor"), EDGE_COLOR);
    gl.drawElements(gl.LINES, 2 * indices.length, gl.UNSIGNED_INT, indices.byteLength);
  }
}
