import { readFileSync, writeFileSync } from 'node:fs'
import { build } from 'esbuild'

const commonOptions = { bundle: true, minify: true, charset: 'utf8', target: ['chrome111', 'firefox115', 'safari16.4'] }
const styles = await build({ ...commonOptions, entryPoints: ['src/styles/index.css'], write: false })
const define = { STYLES: JSON.stringify(styles.outputFiles[0].text), 'process.env.NODE_ENV': '"production"' }

// The banner and footer catch load-time exceptions, which would otherwise replace DSH's UI with its error page.
await build({
  ...commonOptions,
  define,
  entryPoints: ['src/plugin.tsx'],
  outfile: 'dist/plugin.js',
  format: 'cjs',
  external: ['react', 'react-dom', '@deepseek-ai/*'],
  banner: { js: 'window.__ModuleLoader__.load({id:"agent-lab",factory(require){const module={exports:{}};try{' },
  footer: { js: '}catch(error){console.error("agent-lab:",error);return{apply(){}}}return module.exports}})' },
})
const { metafile } = await build({
  ...commonOptions,
  define,
  entryPoints: ['src/standalone.tsx'],
  outfile: 'dist/standalone.js',
  format: 'iife',
  metafile: true,
})

const packageDirectories = new Set(
  Object.keys(metafile.inputs).flatMap((path) => /^node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path) ?? []),
)
const licenses = [...packageDirectories]
  .sort()
  .map((directory) => `${directory.replace('node_modules/', '')}\n\n${readFileSync(`${directory}/LICENSE`, 'utf8')}`)
writeFileSync('dist/LICENSES.txt', licenses.join('\n---\n\n'))
