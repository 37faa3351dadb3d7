/** The bundled style sheet, defined by build.mjs. */
declare const STYLES: string

declare module '@deepseek-ai/dsh-client-ui-primitives' {
  import type { ComponentType, ReactNode } from 'react'

  export const MenuItemButton: ComponentType<{ icon: ReactNode; onSelect(): void; children: ReactNode }>
}
