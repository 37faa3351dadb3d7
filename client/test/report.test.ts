import assert from 'node:assert/strict'
import { test } from 'node:test'
import { parseReport } from '../src/report/parse.ts'

const MESSAGE_KEY = '$message-0123'
const createMessage = (en: string, zh: string) => ({ [MESSAGE_KEY]: { en, zh } })

test('parseReport resolves messages at any depth, including empty ones', () => {
  const json = JSON.stringify({
    title: createMessage('Title', '标题'),
    suite: { notes: [createMessage('Note', '备注')], fault: { remedy: createMessage('', '') } },
  })
  assert.deepEqual(parseReport(json, MESSAGE_KEY, 'en'), {
    title: 'Title',
    suite: { notes: ['Note'], fault: { remedy: '' } },
  })
  assert.deepEqual(parseReport(json, MESSAGE_KEY, 'zh'), {
    title: '标题',
    suite: { notes: ['备注'], fault: { remedy: '' } },
  })
})

test('parseReport preserves run data that resembles a message', () => {
  const texts = { en: 'Text', zh: '文本' }
  const report = { suite: null, args: [texts, { '$message-4567': texts }, MESSAGE_KEY, 0, false] }
  assert.deepEqual(parseReport(JSON.stringify(report), MESSAGE_KEY, 'zh'), report)
})
