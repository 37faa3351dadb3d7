// The entry point of the client outside DSH: served by `agent-lab serve`, or embedded in a report.
import { createRoot } from 'react-dom/client'
import { configureApi } from './api/client.ts'
import { LabPage } from './LabPage.tsx'
import { setLanguage, useLanguage } from './locale/index.ts'
import { EmbeddedReport } from './report/Report.tsx'
import { openLinkedComparison } from './state.ts'
import { Button } from './ui/Button.tsx'
import { injectStyles, Root } from './ui/Root.tsx'

function LanguageSwitch() {
  const [otherLanguage, languageName] = useLanguage() === 'zh' ? ['en', 'English'] : ['zh', '中文']
  return (
    <Button appearance="subtle" lang={otherLanguage} onClick={() => setLanguage(otherLanguage)}>
      {languageName}
    </Button>
  )
}

const darkSchemeQuery = matchMedia('(prefers-color-scheme: dark)')
darkSchemeQuery.onchange = () => document.body.toggleAttribute('data-ds-dark-theme', darkSchemeQuery.matches)
document.body.toggleAttribute('data-ds-dark-theme', darkSchemeQuery.matches)
document.body.style.margin = '0'
setLanguage(navigator.language)
injectStyles()

const reportElement = document.getElementById('report')
if (!reportElement) {
  configureApi(new URL('api', location.href), new URLSearchParams(location.search).get('token'))
  openLinkedComparison()
  addEventListener('hashchange', openLinkedComparison)
}
const actions = <LanguageSwitch />
createRoot(document.getElementById('root') as HTMLElement).render(
  <Root className="page standalone">
    {reportElement ? <EmbeddedReport element={reportElement} actions={actions} /> : <LabPage actions={actions} />}
  </Root>,
)
