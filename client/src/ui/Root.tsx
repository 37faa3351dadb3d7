import { QueryClientProvider } from '@tanstack/react-query'
import { Component, Fragment, type ReactNode } from 'react'
import { queryClient } from '../api/client.ts'
import { t, useLanguage } from '../locale/index.ts'
import { useLabStore } from '../state.ts'
import { Button } from './Button.tsx'
import { Notice } from './Notice.tsx'

/** Provides the style scope, language, query client and error boundary for every mount point of the client. */
export function Root({ className = '', children }: { className?: string; children: ReactNode }) {
  const language = useLanguage()
  return (
    <div className={`agent-lab ${className}`} lang={language}>
      <QueryClientProvider client={queryClient}>
        <ErrorBoundary>
          {/* A language change remounts the children, which also reopens the event stream in the new language. */}
          <Fragment key={language}>{children}</Fragment>
        </ErrorBoundary>
      </QueryClientProvider>
    </div>
  )
}

class ErrorBoundary extends Component<{ children: ReactNode }, { errorMessage?: string }> {
  override state: { errorMessage?: string } = {}

  static getDerivedStateFromError(error: unknown) {
    return { errorMessage: String(error) }
  }

  #handleReset = () => {
    queryClient.clear()
    useLabStore.setState(useLabStore.getInitialState())
    this.setState({ errorMessage: undefined })
  }

  override render() {
    if (!this.state.errorMessage) return this.props.children
    return (
      <Notice tone="danger" action={<Button onClick={this.#handleReset}>{t('error.reset')}</Button>}>
        <strong>{t('error.crashed')}</strong> {this.state.errorMessage}
      </Notice>
    )
  }
}

/** Appends the style sheet to the document. Returns a function that removes it. */
export function injectStyles() {
  const style = document.head.appendChild(document.createElement('style'))
  style.textContent = STYLES
  return () => style.remove()
}
