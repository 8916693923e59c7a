// A reader for acc3d's own GLB files: tightly packed accessors, one material, and one mesh per level of detail.

const ARRAY_TYPES = { 5121: Uint8Array, 5123: Uint16Array, 5125: Uint32Array, 5126: Float32Array };
const COMPONENT_COUNTS = { SCALAR: 1, VEC2: 2, VEC3: 3, VEC4: 4 };
const JSON_OFFSET = 20; // after the file's header and the chunk's
const CHUNK_HEADER_SIZE = 8;

/** Return the `levels` of detail, the `bounds` of the first, and the `color` and `normal` textures. */
export async function parseGlb(buffer) {
  const jsonLength = new DataView(buffer).getUint32(JSON_OFFSET - CHUNK_HEADER_SIZE, true);
  const gltf = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, JSON_OFFSET, jsonLength)));
  const binaryOffset = JSON_OFFSET + jsonLength + CHUNK_HEADER_SIZE;
  const getOffset = (viewIndex) => binaryOffset + (gltf.bufferViews[viewIndex].byteOffset ?? 0);

  function readAccessor(index) {
    if (index === undefined) return null;
    const { bufferView, byteOffset = 0, componentType, count, type } = gltf.accessors[index];
    return new ARRAY_TYPES[componentType](buffer, getOffset(bufferView) + byteOffset, count * COMPONENT_COUNTS[type]);
  }

  function readTexture(reference) {
    if (!reference) return null;
    const { bufferView, mimeType } = gltf.images[gltf.textures[reference.index].source];
    const bytes = new Uint8Array(buffer, getOffset(bufferView), gltf.bufferViews[bufferView].byteLength);
    return createImageBitmap(new Blob([bytes], { type: mimeType }), { colorSpaceConversion: "none" });
  }

  const primitives = gltf.meshes.map((mesh) => mesh.primitives[0]);
  const levels = primitives.map(({ attributes, indices }) => ({
    attributes: ["POSITION", "NORMAL", "TANGENT", "TEXCOORD_0"].map((name) => readAccessor(attributes[name])),
    indices: Uint32Array.from(readAccessor(indices)),
  }));
  const material = gltf.materials[primitives[0].material];
  const textures = [material.pbrMetallicRoughness.baseColorTexture, material.normalTexture];
  const [color, normal] = await Promise.all(textures.map(readTexture));
  return { levels, bounds: gltf.accessors[primitives[0].attributes.POSITION], color, normal };
}
